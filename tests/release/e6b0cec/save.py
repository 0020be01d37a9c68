"""Wrote saved/, with release e6b0cec installed. It is here as a record: a later release must not write them again."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .client import CHAT, COMPLETIONS, GENERATE, PROMPT, PROMPT_IDS, TOKENS, scored_body_for, started_plainly
from .model import write_model

FOUR = {"seed": 1, "ignore_eos": True}
TEMPERED = {"temperature": 0.5, "logprobs_mode": "tempered"}
SCORED = {"prompt_logprobs": 0, "prompt_logprobs_temperature": 0.5}


def rollouts(server):
    def ask(route, sampling, alternatives=0, **others):
        return server.post(route, scored_body_for(route, FOUR | sampling, alternatives, **others))

    yield "completions", [
        ask(COMPLETIONS, {"n": 2}, 1, prompt=[PROMPT, PROMPT]),
        ask(COMPLETIONS, TEMPERED | SCORED),
        ask(COMPLETIONS, {}, echo=True),
        ask(COMPLETIONS, {"max_tokens": 0}, echo=True),
    ]  # fmt: skip
    yield "chat", [ask(CHAT, {"n": 2}, 1), ask(CHAT, TEMPERED | SCORED), ask(CHAT, {"temperature": 0}, echo=True)]
    yield "tokens", [ask(TOKENS, {"n": 2}, 1, output_mode="tokens"), ask(TOKENS, TEMPERED | SCORED)]
    yield "generate", [
        ask(GENERATE, {"temperature": 0.5}, 1, token_ids_logprob=[1], return_text_in_logprobs=True),
        ask(GENERATE, {"n": 2, "logprobs_mode": "raw"}, text=[PROMPT, PROMPT]),
        ask(GENERATE, {}, logprob_start_len=0, return_prompt_token_ids=False, prompt_logprobs_temperature=0.5),
        ask(GENERATE, {"max_tokens": 0}, logprob_start_len=1),
    ]  # fmt: skip
    yield "records", records(ask(COMPLETIONS, {}), ask(COMPLETIONS, TEMPERED), ask(GENERATE, {"n": 2}))
    yield "interrupted", [interrupted(server, mode) for mode in ("abort", "retract", "in_place")]


def records(raw, tempered, batch):
    def plain(reply, names="prompt_ids output_ids logprobs", **extras):
        [choice] = reply["choices"]
        values = PROMPT_IDS, choice["token_ids"], choice["logprobs"]["token_logprobs"]
        return dict(zip(names.split(), values, strict=True)) | extras

    return [
        plain(raw),
        plain(raw, "prompt_token_ids output_token_ids output_logprobs", weight_version="default"),
        plain(raw, "input_ids completion_ids rollout_log_probs", logprobs_mode="raw", temperature=0.5),
        plain(tempered, "prompt_ids response_ids logprobs", temperature=0.5, choices="the user's own", reward=1),
        plain(raw, "prompt_ids token_ids logprobs", weight_versions=raw["choices"][0]["weight_versions"]),
        {"response": raw, "reward": 1},
        {"response": batch},
        {"custom_id": "1", "response": {"status_code": 200, "body": tempered}, "error": None},
    ]


def interrupted(server, mode):
    """A rollout that a pause and an update cut into. Asked for again until they do."""
    body = scored_body_for(GENERATE, FOUR | {"max_tokens": 48})
    while True:
        server.post("/update_weights_from_disk", {"model_path": "model", "weight_version": "default"})
        with ThreadPoolExecutor() as pool:
            asking = pool.submit(server.post, GENERATE, body)
            while not (asking.done() or server.get("/get_load")[0]["num_running_reqs"]):
                pass
            server.post("/pause_generation", {"mode": mode})
            server.post("/update_weights_from_disk", {"model_path": "model", "weight_version": 1})
            server.post("/continue_generation")
        meta = asking.result()["meta_info"]
        if 0 < meta["completion_tokens"] < 48 if mode == "abort" else len(meta["weight_versions"]) == 2:
            return asking.result()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, started_plainly(write_model(Path(folder, "model"))) as server:
        for name, lines in rollouts(server.wait_until_ready()):
            with open(Path(__file__).parent / "saved" / f"{name}.jsonl", "x") as file:
                file.writelines(json.dumps(line) + "\n" for line in lines)
