"""`samebit verify` on replies that were resumed."""

import pytest

from support.client import CHAT, COMPLETIONS, GENERATE, TOKENS, events, whole
from support.requests import tokens

FIELD, PROMPT, GIVEN = "resume_token_ids", list(tokens(20)), list(b"abab")
SHARED = {"frequency_penalty": 2, "logit_bias": dict.fromkeys(b"abc", 50), "n": 2}
SAMPLING = SHARED | {"seed": 1, "max_tokens": 9, "min_tokens": 7, FIELD: GIVEN}
NATIVE = {"sampling_params": SHARED | {"sampling_seed": 1, "max_new_tokens": 9}, "return_prompt_token_ids": True}
BATCH = {FIELD: [GIVEN, [], GIVEN[::-1]]}
ONE = SAMPLING | {"prompt": PROMPT, "logprobs": 0, "return_token_ids": True, "n": 1}
MASKED = {"frequency_penalty": 0, "logit_bias": {}, "top_k": 3, "logprobs_mode": "processed", "ignore_eos": True}


@pytest.mark.parametrize(
    ("route", "body", "checked", "given"),
    [
        (COMPLETIONS, ONE | {"echo": True}, 5, 4),
        (COMPLETIONS, ONE | MASKED | {"return_sampling_mask": True}, 5, 4),
        (COMPLETIONS, ONE | BATCH | {"prompt": [PROMPT] * 3, "n": 2}, 38, 16),
        (GENERATE, NATIVE | BATCH | {"input_ids": [PROMPT] * 3, "return_logprob": True}, 38, 16),
        (TOKENS, {"token_ids": PROMPT, "sampling_params": SAMPLING | {"logprobs": 0}, "return_token_ids": True}, 10, 8),
        (
            CHAT,
            SAMPLING | {"messages": [{"role": "user", "content": "Sea"}], "logprobs": True, "return_token_ids": True},
            10,
            8,
        ),
    ],
)
async def test_with_its_request_it_is_checked_and_without_it_is_a_bad_line(client, check, route, body, checked, given):
    reply = await whole(client, route, **body)
    report = await check([{"request": body, "response": reply}], "--replay")
    assert (report.bad_lines, report.tokens, report.differing, report.masked) == ({}, checked, 0, given)
    assert (report.replayed > 0, report.diverging, report.not_replayed.total()) == (True, 0, 0)
    assert "or a resumed reply" in (await check([reply])).bad_lines[1]


async def test_other_given_tokens_are_a_difference(client, check):
    record = {"request": ONE | {FIELD: GIVEN[::-1]}, "response": await whole(client, **ONE)}
    report = await check([record])
    assert (report.differing, report.first_difference.position) == (5, 4)


async def test_what_does_not_say_where_its_tokens_begin_is_a_bad_line(client, check):
    [choice] = (await whole(client, **ONE))["choices"]
    plain = {"prompt_ids": PROMPT, "output_ids": choice["token_ids"], "logprobs": choice["logprobs"]["token_logprobs"]}
    last = (await events(client, **ONE))[-1] | {"prompt_token_ids": PROMPT}
    report = await check([plain | {"sampling_params": SAMPLING}, {"request": ONE, "response": last}])
    first, second = report.bad_lines.values()
    assert "save the whole output" in first and "one event of a stream" in second
