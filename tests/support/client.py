"""A strict client for /v1/completions."""

import asyncio
import json

from prometheus_client.parser import text_string_to_metric_families


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


async def whole(client, **body):
    async with client.post("/v1/completions", json=body) as response:
        assert response.status == 200, await response.text()
        return strict_json(await response.text())


async def events(client, **body):
    async with client.post("/v1/completions", json=body | {"stream": True}) as response:
        assert (response.status, response.content_type) == (200, "text/event-stream"), await response.text()
        *frames, done, rest = (await response.text()).split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [strict_json(frame.removeprefix("data: ")) for frame in frames]


def fold(stream):
    """A stream's events as a whole response's choices. Checks that each choice's events tile it."""
    choices = {}
    for part in (json.loads(json.dumps(part)) for event in stream for part in event["choices"]):
        start, end = part["token_bounds"]
        assert len(part.get("token_ids", range(start, end))) == end - start
        choice = choices.setdefault(part["index"], part)
        if choice is part:
            assert start == 0
            continue
        assert choice["finish_reason"] is None and start == choice["token_bounds"][1] < end
        assert part.get("prompt_token_ids") is None and part["seed"] == choice["seed"]
        choice.update(finish_reason=part["finish_reason"], stop_reason=part["stop_reason"], token_bounds=[0, end])
        for name in {"text", "token_ids"} & set(part):
            choice[name] += part[name]
        for name, values in (part["logprobs"] or {}).items():
            assert len(values) == end - start
            choice["logprobs"][name] += values
    assert all(choice["finish_reason"] for choice in choices.values())
    return [choices[index] for index in sorted(choices)]


async def streamed(client, **body):
    """The same as `whole`, by way of a stream."""
    *stream, last = await events(client, **body, stream_options={"include_usage": True})
    assert last["choices"] == []
    return {"choices": fold(stream), "usage": last["usage"]}


async def metrics(client):
    async with client.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return {sample.name: sample for family in families for sample in family.samples}


async def until_metric(client, name, value):
    async with asyncio.timeout(300):
        while (await metrics(client))[name].value != value:  # noqa: ASYNC110 (another process changes it)
            await asyncio.sleep(0.02)
