"""`samebit verify --replay`, against the scripted server."""

import pytest

from samebit.cli.verify.output import as_text

from support.client import CHAT, COMPLETIONS, GENERATE, TOKENS, whole
from support.records import NATIVE, PROMPT
from support.requests import weights
from support.scripted import Ring

SHAPED = {"top_k": 30, "presence_penalty": 1, "temperature": 0.8, "logit_bias": {"7": 2}, "ignore_eos": True, "n": 2}
ASKED = SHAPED | {"max_tokens": 6, "min_tokens": 2, "return_token_ids": True, "model": "toy"}  # and no seed
OF_SGLANG = SHAPED | {"max_new_tokens": 6}


@pytest.mark.parametrize(
    "route, body, count",
    [
        (COMPLETIONS, ASKED | {"prompt": ["Sea", "Salt"], "echo": True, "logprobs": 1, "best_of": 2}, 4),
        (COMPLETIONS, ASKED | {"prompt": PROMPT, "logprobs": 0, "logprobs_mode": "processed"}, 2),
        (
            COMPLETIONS,
            ASKED | {"prompt": PROMPT, "regex": "[a-c]{30}", "stop": "aa", "min_tokens": 0, "ignore_eos": False},
            2,
        ),
        (CHAT, ASKED | {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 2}, 2),
        (TOKENS, {"token_ids": PROMPT, "return_token_ids": True, "sampling_params": SHAPED | {"max_tokens": 6}}, 2),
        (GENERATE, NATIVE | {"sampling_params": OF_SGLANG}, 2),
        (
            GENERATE,
            NATIVE | {"input_ids": [PROMPT, [5]], "sampling_params": [OF_SGLANG, {"max_new_tokens": 9, "top_k": 2}]},
            3,
        ),
    ],
)
async def test_a_response_with_its_request_replays_and_only_under_its_weights(ring, client, check, route, body, count):
    record = {"request": body, "response": await whole(client, route, **body)}
    report = await check([record], "--replay")
    assert (report.replayed, report.diverging, report.differing, report.not_replayed) == (count, 0, 0, {})
    await ring.manager.commands.run(weights(1))
    assert (await check([record], "--replay")).replayed == 0
    assert (await check([record], "--replay", "--ignore-versions")).diverging > 0


async def test_a_replay_finds_what_rescoring_cannot_and_says_what_a_record_lacks(check, plain):
    sampling = {"temperature": 0.7, "ignore_eos": True}
    good = plain | {"logprobs_mode": "raw", "seed": 1, "sampling_params": sampling}
    unscored = plain | {"logprobs": None, "sampling_params": NATIVE["sampling_params"]}
    lacking = [plain, good | {"seed": None}, good | {"seed": None, "sampling_params": {"seed": 1, "n": 2}}]
    report = await check([good, unscored, good | {"seed": 2}, *lacking], "--replay")
    assert (report.tokens, report.differing, report.replayed, report.diverging) == (25, 0, 3, 1)
    assert str(report.first_divergence).startswith("line 3, choice 0, output position ")
    assert "5 saved without their `request`" in as_text(report) and "10 saved without their choice's `seed`" in as_text(
        report
    )
    ends_early = good | {"sampling_params": sampling | {"stop_token_ids": plain["output_ids"][1:2]}}
    assert str((await check([ends_early], "--replay")).first_divergence).endswith("sampled the end")


async def test_a_conversation_that_becomes_another_prompt_is_not_replayed(client, check):
    body = ASKED | {"messages": [{"role": "user", "content": "Hi"}]}
    record = {"request": body, "response": await whole(client, CHAT, **body)}
    async with Ring(template="{{ messages[0].content }}").serve() as other:
        report = await check([record], "--replay", "--url", str(other.make_url("")))
    assert report.replayed == 0 and "12 whose conversation the server's template" in as_text(report)


async def test_a_replay_takes_the_sdks_arguments_and_no_seed_but_its_requests(client, check):
    body = {"prompt": PROMPT, "seed": -5, "n": 2, "max_tokens": 5, "logprobs": 0}
    extra = {"top_k": 3, "return_token_ids": True, "ignore_eos": True}
    record = {"request": body | {"extra_body": extra}, "response": await whole(client, **body, **extra)}
    report = await check([record], "--replay")
    assert report.replayed and not report.first_divergence
    report = await check([record | {"request": body | extra | {"seed": 4}}], "--replay")
    assert "does not come from its request's 4" in report.bad_lines[1]
