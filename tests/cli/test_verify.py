"""`samebit verify`, against the scripted server."""

import asyncio
import gzip
import json
import math
import re
import socket
import subprocess
import sys

import numpy as np
import pytest
from msgspec.structs import replace

from samebit.base.errors import FatalError
from samebit.cli.verify.output import as_text
from samebit.config.keys import Key, Keys
from samebit.frontend.transport.auth import Auth
from samebit.protocol.commands import Continue, Pause, UnloadAdapter
from samebit.protocol.fingerprint import Fingerprint

from support.adapters import load_scripted
from support.client import CHAT, COMPLETIONS, GENERATE, TOKENS, events, until, whole
from support.models import save, tiny_llama
from support.records import NATIVE, OPENAI, PROMPT, SAMPLING
from support.requests import weights
from support.scripted import Ring
from support.server import launch


@pytest.mark.parametrize(
    "route, body, count",
    [
        (COMPLETIONS, OPENAI | {"prompt": [PROMPT, PROMPT[:3]], "logprobs": 0}, 20),
        (COMPLETIONS, OPENAI | {"prompt": PROMPT, "logprobs": 1, "echo": True, "logprobs_mode": "tempered"}, 48),
        (COMPLETIONS, OPENAI | {"prompt": PROMPT, "logprobs": 1, "echo": True, "max_tokens": 0}, 38),
        (COMPLETIONS, OPENAI | {"prompt": PROMPT, "prompt_logprobs": 1, "prompt_logprobs_temperature": 0.5}, 38),
        (CHAT, OPENAI | {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}, 10),
        (TOKENS, {"token_ids": PROMPT, "return_token_ids": True, "sampling_params": SAMPLING | {"logprobs": 2}}, 10),
        (GENERATE, NATIVE, 5),
        (GENERATE, NATIVE | {"input_ids": [PROMPT, PROMPT], "logprob_start_len": 16}, 16),
        (GENERATE, NATIVE | {"return_prompt_token_ids": False, "logprob_start_len": 0}, 24),
        (GENERATE, NATIVE | {"sampling_params": NATIVE["sampling_params"] | {"temperature": 0}}, 5),
    ],
)
async def test_a_saved_response_verifies_as_it_is_and_only_under_its_weights(ring, client, check, route, body, count):
    reply = await whole(client, route, **body)
    for record in reply, {"request": body, "response": reply}:
        report = await check([record], "--temperature", "2")
        assert (report.tokens, report.differing, report.largest_gap, report.divergence) == (count, 0, 0, 0)
    await ring.manager.commands.run(weights(1))
    report = await check([reply])
    unscored = {"that are not masked and have no logprob": 10} if "prompt_logprobs" in body else {}
    assert (report.tokens, report.skipped) == (0, {"of other weights than '1'": count} | unscored)
    assert (await check([reply], "--ignore-versions")).differing == count


async def test_the_report_has_the_figures_and_the_first_bad_position(check, plain):
    def shifted(position, by):
        return plain | {"logprobs": [value + by * (i == position) for i, value in enumerate(plain["logprobs"])]}

    records = [plain, shifted(3, -0.5), shifted(0, 0.001)]
    report = await check(records, "--concurrency", "2")
    assert (report.records, report.tokens, report.differing) == (3, 15, 2)
    assert report.largest_gap == pytest.approx(0.5, abs=1e-5)
    assert report.divergence == pytest.approx(math.exp(0.5) - 1.5, abs=1e-5)
    assert f"line 2, choice 0, output position 3 (token {plain['output_ids'][3]})" in as_text(report)
    assert (await check(records, "--tolerance", "0.01")).differing == 1


async def test_one_bit_is_a_difference_and_float32s_short_spelling_is_none(check, plain):
    short = [float(str(np.float32(value))) for value in plain["logprobs"]]
    assert short != plain["logprobs"] and (await check([plain | {"logprobs": short}])).differing == 0
    neighbours = np.nextafter(np.float32(plain["logprobs"]), 0).tolist()
    assert (await check([plain | {"logprobs": neighbours}])).differing == 5


async def test_another_engines_record_takes_its_temperature_from_itself_or_the_flag(client, check):
    meta = (await whole(client, GENERATE, **NATIVE))["meta_info"]
    theirs = {
        "prompt_token_ids": PROMPT,
        "meta_info": {name: meta[name] for name in ("output_token_logprobs", "finish_reason")},
    }
    logprobs, ids, _ = zip(*meta["output_token_logprobs"], strict=True)
    own = {"input_ids": PROMPT, "completion_ids": ids, "logprobs": logprobs, "temperature": 0.7, "reward": 1}
    assert (await check([theirs, own])).differing == 5
    assert (await check([theirs, own], "--temperature", "0.7")).differing == 0


async def test_a_plain_record_may_have_any_other_keys(check, plain):
    others = {"choices": ["A", "B"], "meta_info": {}, "response": [1], "error": "wrong", "prompt_logprobs": [None, {}]}
    report = await check([plain | {name: value} for name, value in others.items()])
    assert (report.tokens, report.differing) == (25, 0)


async def test_tokens_made_on_stale_kv_are_skipped(ring, client, check):
    sampling = NATIVE["sampling_params"] | {"max_new_tokens": 300}
    asking = asyncio.create_task(whole(client, GENERATE, **NATIVE | {"sampling_params": sampling}))
    await until(lambda: len(ring.runner.steps) > 5)
    for action in Pause("in_place"), weights(1), Continue():
        await ring.manager.commands.run(action)
    report = await check([await asking])
    assert report.tokens == 0 and report.skipped.total() == 300 and report.skipped["that were made on stale KV"]


@pytest.mark.parametrize(
    "write",
    [
        lambda line: f"\ufeff{line}\r\n\r\n  \r\n\ufeff{line}".encode(),
        lambda line: f"{line}\r\n{line}\r\n".encode("utf-16"),
        lambda line: gzip.compress(f"{line}\n{line}\n".encode()),
        lambda line: f'{line[:-1]}, "text": "café \x85"}}\n'.encode("latin-1") * 2,
        lambda line: f'{line[:-1]}, "text": "\u2028", "reward": NaN, "error": null}}\n'.encode() * 2,
    ],
)
async def test_files_as_people_save_them(check, plain, write):
    report = await check(write(json.dumps(plain)))
    assert (report.records, report.tokens, report.differing) == (2, 10, 0)


@pytest.mark.parametrize(
    "change, cause",
    [
        (b'{"prompt_ids": [1', "not JSON"),
        (b"[" * 10**5, "not JSON"),
        (b"7", "not a JSON object"),
        (b'{"error": {"message": "x"}}', "an error"),
        (b'{"choices": [7]}', "not shaped like a response"),
        ({"logprobs": None}, "has none of logprobs"),
        ({"logprobs": [-1.0]}, "1 logprobs for 5 output ids"),
        ({"logprobs": [math.nan] * 5}, "NaN"),
        ({"logprobs": [{}] * 5}, r"logprobs\[0\]"),
        ({"prompt_ids": []}, "prompt is empty"),
        ({"prompt_ids": "text"}, "prompt_ids"),
        ({"prompt_ids": [10**6]}, "the server refuses it: .*1000000"),
        ({"logprobs_mode": "processed", "logprobs": [-1] * 5}, "`processed`"),
        ({"weight_versions": [{"version": "default", "start": 0, "end": 4}]}, "do not cover"),
    ],
)
async def test_a_bad_record_is_named_by_its_line_and_the_rest_is_checked(check, plain, change, cause):
    bad = change if isinstance(change, bytes) else json.dumps(plain | change).encode()
    good = json.dumps(plain).encode()
    report = await check(good + b"\n\n" + bad + b"\n" + good)
    assert (report.records, report.tokens, report.differing, [*report.bad_lines]) == (3, 10, 0, [3])
    assert re.search(cause, report.bad_lines[3])


async def test_a_response_that_lacks_something_says_what(client, check):
    stream = await events(client, **OPENAI, prompt=PROMPT, logprobs=0)
    for record, cause in [
        (await whole(client, prompt=PROMPT, logprobs=0), "ask with return_token_ids"),
        (await whole(client, GENERATE, **NATIVE | {"return_prompt_token_ids": False}), "return_prompt_token_ids"),
        (await whole(client, **OPENAI, prompt=PROMPT), "no logprobs"),
        (stream[0], "one event of a stream"),
        (stream[-1], "one event of a stream"),
    ]:
        assert cause in (await check([record])).bad_lines[1]


async def test_weights_that_change_meanwhile_give_no_verdict(ring, check, plain):
    await ring.manager.commands.run(Pause("retract"))
    checking = asyncio.create_task(check([plain]))
    await until(lambda: ring.manager.requests)
    for action in weights(1), Continue():
        await ring.manager.commands.run(action)
    with pytest.raises(FatalError, match="changed from 'default' to '1'"):
        await checking


async def test_the_commands_exit_status(plain):
    async def verify(record, *flags):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], asyncio.subprocess.PIPE)
        process = await asyncio.create_subprocess_exec(sys.executable, "-m", "samebit", "verify", "-", *flags, **pipes)
        output = b"".join(await process.communicate(json.dumps(record).encode())).decode()
        assert "Traceback" not in output
        return process.returncode, " ".join(output.split())

    ring = Ring()
    ring.auth = Auth(Keys(Key("secret")), on_loopback=True)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with ring.serve() as client:
            flags = "--url", f"127.0.0.1:{client.port}/v1", "--api-key", "secret"
            for record, given, status, said in [
                (plain, flags, 0, "tokens checked 5 tokens that differ 0 largest gap 0 KL estimate 0 per token"),
                (plain | {"logprobs": [-1] * 5}, flags, 1, "first difference line 1"),
                (plain | {"weight_version": 3}, flags, 2, "no token that could be checked"),
                (plain, flags[:2], 2, "answered 401"),
                (plain, ("--url", f"127.0.0.1:{closed.getsockname()[1]}"), 2, "cannot reach"),
            ]:
                code, output = await verify(record, *given)
                assert code == status and said in output, output


@pytest.mark.parametrize(
    "part, said",
    [
        ({}, "the fingerprints are equal"),
        ({"arithmetic": 99}, "made with another arithmetic (99, not "),
        ({"device": "H100+triton3.6"}, "made with another device (H100+triton3.6, not cpu)"),
        ({"dtype": "bfloat16", "weights_digest": "0" * 32}, "made with another dtype (bfloat16, not float32)"),
        ({"config_digest": "0" * 16, "weights_digest": "0" * 32}, "made with another config and other weights"),
        (None, "has no fingerprint"),
    ],
)
async def test_the_report_says_which_part_of_the_fingerprint_differs(ring, check, plain, part, said):
    own = Fingerprint.parse(ring.manager.commands.state.system_fingerprint)
    record = plain | {"system_fingerprint": "fp_44709d6fcb" if part is None else str(replace(own, **part))}
    agreeing, differing = await check([record]), await check([record | {"logprobs": [-1] * 5}])
    assert (agreeing.tokens, agreeing.differing, differing.differing) == (5, 0, 5)
    assert said in as_text(differing) and "possible cause" not in as_text(agreeing)
    [comparison] = agreeing.fingerprints
    assert comparison.startswith(said.removeprefix("made with ") if part else "the same" if part == {} else "none")
    assert ("other weights" in comparison) == ("other weights" in said)


async def test_weights_are_known_by_their_digest_whatever_their_name(ring, client, check):
    sampling = NATIVE["sampling_params"] | {"max_new_tokens": 100}
    asking = asyncio.create_task(whole(client, GENERATE, **NATIVE | {"sampling_params": sampling}))
    await until(lambda: len(ring.runner.steps) > 5)
    await ring.manager.commands.run(weights(1))
    cut = (reply := await asking)["meta_info"]["weight_versions"][0]["end"]
    await ring.manager.commands.run(replace(weights(0), version="renamed"))
    report = await check([{"request": NATIVE, "response": reply}], "--replay")
    assert (report.tokens, report.differing, report.skipped.total()) == (cut, 0, 100 - cut)
    assert (report.replayed, report.diverging, report.not_replayed) == (
        1,
        0,
        {"that came after a weight update": 100 - cut},
    )
    await ring.manager.commands.run(replace(weights(2), version="default"))
    report = await check([reply])
    assert report.differing == report.tokens == cut and "made with other weights" in as_text(report)


async def test_other_weights_under_the_same_name_meanwhile_give_no_verdict(ring, check, plain):
    await ring.manager.commands.run(Pause("retract"))
    checking = asyncio.create_task(check([plain]))
    await until(lambda: ring.manager.requests)
    for action in replace(weights(1), version="default"), Continue():
        await ring.manager.commands.run(action)
    with pytest.raises(FatalError, match="fingerprint changed"):
        await checking


@pytest.mark.slow
async def test_the_commands_that_need_no_server(tmp_path):
    def samebit(*words):
        done = subprocess.run([sys.executable, "-m", "samebit", *map(str, words)], capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    model, file, body = (
        save(tiny_llama(), tmp_path / "model"),
        tmp_path / "saved.jsonl",
        OPENAI | {"prompt": "Sea", "logprobs": 0},
    )
    with launch(model, "--dtype", "bfloat16", "--weight-version", "7") as server:
        async with server.client() as client:
            reply = await whole(client, **body)
    file.write_text(json.dumps({"request": body, "response": reply}))
    assert samebit("fingerprint", "--dtype", "bfloat16", model) == (0, reply["system_fingerprint"])
    status, said = samebit("verify", file, "--replay", "--model", model, "--dtype=bfloat16", "--kernels", "portable")
    assert status == 0 and "recorded with the same, 1 of 1" in said and "replayed 2 choices that differ 0" in said
    status, said = samebit("verify", tmp_path / "absent", "--model", model)
    assert status == 2 and "cannot read" in said and "ready" not in said
    assert samebit("verify", file, "--dtype", "float32")[1].endswith(
        "--dtype needs --model; a running server has its own"
    )


@pytest.mark.parametrize("sampling", [{"max_new_tokens": 5}, {"max_tokens": 5, "logprobs_mode": "tempered"}])
async def test_a_plain_records_sampling_params_say_which_logprobs_it_has(client, check, sampling):
    reply = await whole(client, GENERATE, **NATIVE)
    logprobs = [logprob for logprob, *_ in reply["meta_info"]["output_token_logprobs"]]
    record = {"prompt_ids": PROMPT, "output_ids": reply["output_ids"], "logprobs": logprobs}
    report = await check([record | {"sampling_params": sampling | {"temperature": 0.7}}])
    assert (report.tokens, report.differing) == (5, 0)


async def test_a_fingerprint_is_compared_even_if_its_only_range_names_other_weights(client, check):
    reply = await whole(client, **OPENAI, prompt=PROMPT, logprobs=0)
    reply["choices"][0]["logprobs"]["token_logprobs"][0] -= 1
    reply["system_fingerprint"] = reply["system_fingerprint"][:-32] + "f" * 32
    assert "made with other weights" in as_text(await check([reply]))


class TestAdapters:
    @pytest.fixture
    async def ring(self):
        return Ring(enable_lora=True)

    @pytest.fixture(autouse=True)
    async def loaded(self, ring, client):
        for number, name in enumerate("ab", start=1):
            await ring.manager.commands.run(load_scripted(name, number))

    @pytest.mark.parametrize(
        "route, body, count",
        [
            (COMPLETIONS, OPENAI | {"prompt": PROMPT, "logprobs": 0, "model": "toy:a"}, 10),
            (CHAT, OPENAI | {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "lora_path": "a"}, 10),
            (GENERATE, NATIVE | {"lora_path": "a"}, 5),
        ],
    )
    async def test_a_record_is_checked_by_its_weights_under_any_name(self, ring, client, check, route, body, count):
        records, run = [{"request": body, "response": await whole(client, route, **body)}], ring.manager.commands.run
        await run(load_scripted("a", 3))
        report = await check(records)
        assert (report.differing, [*report.causes]) == (count, ["the record was made with other weights"])
        await run(UnloadAdapter("a"))
        report = await check(records, "--replay", "--ignore-versions")
        assert report.skipped == report.not_replayed == {"of the adapter 'a', which is not loaded": count}
        for change in load_scripted("c", 1), load_scripted("a", 3):
            await run(change)
            report = await check(records, "--replay")
            assert (report.tokens, report.differing, report.replayed, report.diverging) == (count, 0, count / 5, 0)
            assert f"'c': {ring.manager.commands.state.adapters[1].system_fingerprint}" in as_text(report)

    async def test_a_record_without_a_fingerprint_is_checked_by_its_names(self, client, check):
        body = NATIVE | {"input_ids": [PROMPT] * 3, "lora_path": ["b", None, "a"], "logprobs_mode": "raw"}
        replies = await whole(client, GENERATE, **body)
        for reply in replies:
            reply["meta_info"] = {name: reply["meta_info"][name] for name in ("output_token_logprobs", "finish_reason")}
        logprobs, ids, _ = zip(*replies[0]["meta_info"]["output_token_logprobs"], strict=True)
        plain = {"prompt_ids": PROMPT, "output_ids": ids, "logprobs": logprobs}
        named = [plain | names for names in ({"model": "b"}, {"model": "toy:b"}, {"model": 7, "lora_path": "b"})]
        report = await check([*named, {"request": body, "response": replies}])
        assert (report.tokens, report.differing) == (30, 0)
        for field in "model", "lora_path":
            report = await check([plain | {field: "gone"}])
            assert report.differing == 5 and "'gone', which is neither the server's model nor an adapter" in as_text(
                report
            )
