"""`samebit verify` opens all that the release saved. The bits may have changed since, so it may find differences."""

import gzip
import json
import re
from pathlib import Path

import pytest

from .client import API_KEY, COMPLETIONS, PROMPT_IDS, run, scored_body_for

SAVED = Path(__file__).parent / "saved"
# The lines of each file, and the logprobs on each line. A prompt's first token has none.
LOGPROBS = {
    "completions": [16, 3 + 4, 3 + 4, 3],
    "chat": [8, 18 + 4, 18 + 4],
    "tokens": [8, 3 + 4],
    "generate": [4, 16, 3 + 4, 2],
    "records": [4, 4, 4, 4, 4, 4, 8, 4],
}


def verify(server, file, *flags, stdin=None):
    """The exit status, and the report's rows."""
    result = run("samebit", "verify", file, "--url", server.url, *flags, stdin=stdin, SAMEBIT_API_KEY=API_KEY)
    assert result.returncode in (0, 1) and "Traceback" not in result.stderr, result.stderr
    rows = dict(re.findall(r"^(\S.*?)  +(.*)$", result.stdout, re.MULTILINE))
    assert rows.keys() >= {"records", "tokens checked", "tokens that differ", "largest gap", "KL estimate"}
    assert result.returncode == (int(rows["tokens that differ"].split()[0]) > 0)
    return result.returncode, rows


def counts(rows):
    return int(rows["records"]), int(rows["tokens checked"]), rows.get("tokens skipped")


@pytest.mark.parametrize("name", LOGPROBS)
def test_saved_files_open_whole(plain, name):
    _, rows = verify(plain, SAVED / f"{name}.jsonl")
    assert counts(rows) == (len(LOGPROBS[name]), sum(LOGPROBS[name]), None)


def test_saved_rollouts_that_an_update_cut_into(plain):
    """An abort after 26 tokens; 31 tokens and 17 of the next weights; 26 tokens and 22 on stale KV."""
    records, checked, skipped = counts(verify(plain, SAVED / "interrupted.jsonl")[1])
    assert (records, checked, re.findall(r"\d+", skipped)) == (3, 26 + 31 + 26, ["17", "22"])
    records, checked, skipped = counts(verify(plain, SAVED / "interrupted.jsonl", "--ignore-versions")[1])
    assert (records, checked, re.findall(r"\d+", skipped)) == (3, 26 + 31 + 17 + 26, ["22"])


def test_saved_files_open_gzipped_joined_and_in_utf16_from_standard_input(plain, tmp_path):
    text = "\r\n\ufeff".join((SAVED / f"{name}.jsonl").read_text() for name in ("tokens", "records"))
    (file := tmp_path / "joined").write_bytes(gzip.compress(text.encode("utf-16")))
    with file.open("rb") as stdin:
        _, rows = verify(plain, "-", "--concurrency", 1, stdin=stdin)
    lines = LOGPROBS["tokens"] + LOGPROBS["records"]
    assert counts(rows) == (len(lines), sum(lines), None)


def test_verdicts_on_a_fresh_record(plain, tmp_path):
    sampling = {"seed": 1, "ignore_eos": True, "temperature": 0.5, "logprobs_mode": "tempered"}
    [choice] = plain.post(COMPLETIONS, scored_body_for(COMPLETIONS, sampling))["choices"]
    bare = {"prompt_ids": PROMPT_IDS, "output_ids": choice["token_ids"]}
    bare["logprobs"] = choice["logprobs"]["token_logprobs"]
    (file := tmp_path / "fresh.jsonl").write_text(f"{json.dumps(bare | {'temperature': 0.5})}\n{json.dumps(bare)}\n")
    assert verify(plain, file, "--temperature", 0.5)[0] == 0
    assert verify(plain, file, "--tolerance", 10)[0] == 0
    status, rows = verify(plain, file)
    assert status == 1 and rows["first difference"].startswith("line 2, choice 0, output position 0")


def test_a_bad_record_gives_no_verdict(plain, tmp_path):
    (file := tmp_path / "bad.jsonl").write_text("\n{}\n")
    result = run("samebit", "verify", file, "--url", plain.url, "--api-key", API_KEY)
    assert result.returncode == 2 and "line 2" in result.stderr
