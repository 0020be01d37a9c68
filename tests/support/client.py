"""A strict client. The route is /v1/completions unless one is named."""

import argparse
import asyncio
import contextlib
import json
import socket

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from samebit.cli.verify import command as verify

COMPLETIONS, CHAT, GENERATE, TOKENS = "/v1/completions", "/v1/chat/completions", "/generate", "/inference/v1/generate"
ENDLESS = {"prompt": "Sea", "max_tokens": 99000, "ignore_eos": True}
_SEEDED = {"seed": 7, "logprobs": 3, "echo": True, "ignore_eos": True, "max_tokens": 20}
PROBES = [_SEEDED | {"prompt": "Salt marsh, " * 6}, _SEEDED | {"prompt": "Sea", "n": 3, "presence_penalty": 0.5}]


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


async def whole(client, route=COMPLETIONS, **body):
    async with client.post(route, json=body) as response:
        assert response.status == 200, await response.text()
        return strict_json(await response.text())


async def refusal(client, route=COMPLETIONS, **body):
    """The param and the message of a 400."""
    async with client.post(route, json=body) as response:
        assert response.status == 400, await response.text()
        error = (await response.json())["error"]
    return error["param"], error["message"]


async def events(client, route=COMPLETIONS, **body):
    async with client.post(route, json=body | {"stream": True}) as response:
        assert (response.status, response.content_type) == (200, "text/event-stream"), await response.text()
        *frames, done, rest = (await response.text()).split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [strict_json(frame.removeprefix("data: ")) for frame in frames]


async def open_request(port, route, data, length=None):
    """A connection with small buffers, on which nothing is read until the caller does so."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.setblocking(False)
    await asyncio.get_running_loop().sock_connect(connection, ("127.0.0.1", port))
    reader, writer = await asyncio.open_connection(sock=connection, limit=4096)
    head = f"POST {route} HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: {length or len(data)}\r\n\r\n"
    writer.write(head.encode() + data)
    return reader, writer


def fold(stream):
    """A stream's events as a whole response's choices. Checks that each choice's events tile it."""
    choices, messages = {}, {}
    for part in (json.loads(json.dumps(part)) for event in stream for part in event["choices"]):
        if "delta" in part:
            _add_delta(messages, part["index"], part.pop("delta"))
            if "token_bounds" not in part:
                continue  # it only opens the choice
        start, end = part["token_bounds"]
        assert len(part.get("token_ids", range(start, end))) == end - start
        assert sum(one["end"] - one["start"] for one in part["weight_versions"]) == end - start
        choice = choices.setdefault(part["index"], part)
        if choice is part:
            assert start == 0
            continue
        assert choice["finish_reason"] is None and start == choice["token_bounds"][1]
        assert start < end or part["finish_reason"] == "abort"
        assert part.get("prompt_token_ids") is None and "prompt_logprobs" not in part and part["seed"] == choice["seed"]
        choice.update(finish_reason=part["finish_reason"], stop_reason=part["stop_reason"], token_bounds=[0, end])
        choice["weight_version"] = part["weight_version"]
        choice["weight_versions"] = join_ranges(choice["weight_versions"], part["weight_versions"])
        for name in {"text", "token_ids"} & set(part):
            choice[name] += part[name]
        for name, values in (part["logprobs"] or {}).items():
            assert len(values) == end - start
            choice["logprobs"][name] += values
    assert all(choice["finish_reason"] for choice in choices.values())
    for index, message in messages.items():
        choices[index]["message"] = message | (
            {"content": message["content"] or None} if "tool_calls" in message else {}
        )
    return [choices[index] for index in sorted(choices)]


def join_ranges(before, after):
    if before and after and before[-1] | {"start": 0, "end": 0} == after[0] | {"start": 0, "end": 0}:
        assert before[-1]["end"] == after[0]["start"]
        return [*before[:-1], after[0] | {"start": before[-1]["start"]}, *after[1:]]
    return before + after


def _add_delta(messages, index, delta):
    if "role" in delta:
        assert index == len(messages), "choices must open once each, in order"
        messages[index] = delta
        return
    message = messages[index]
    for call in delta.pop("tool_calls", []):
        assert call.pop("index") == len(message.setdefault("tool_calls", []))
        message["tool_calls"].append(call)
    for name, text in delta.items():
        message[name] = message.get(name, "") + text


def fold_frames(frames, cumulative):
    """A /generate stream as its whole replies. Checks each frame's counts and bounds against its own lists."""
    replies = {}
    for frame in json.loads(json.dumps(frames)):
        index, meta = frame.pop("index", 0), frame["meta_info"]
        start, end = meta["output_token_logprobs_bounds"]
        lists = [
            frame["output_ids"],
            *(v for name, v in meta.items() if name.startswith("output") and name.endswith("logprobs")),
        ]
        assert {len(values) for values in lists} == {end if cumulative else end - start}
        assert meta["output_token_logprobs_length"] == meta["completion_tokens"] == end
        before = replies.get(index)
        assert start == (before["meta_info"]["completion_tokens"] if before else 0)
        if before:
            assert before["meta_info"]["finish_reason"] is None
            for old, new in (before, frame), (before["meta_info"], meta):
                for name, value in old.items():
                    if name == "text" or name.endswith(("_ids", "logprobs")):
                        assert not cumulative or new[name][: len(value)] == value
                        new[name] = new[name] if cumulative else value + new.get(name, value[:0])
        if before and not cumulative:
            meta["weight_versions"] = join_ranges(before["meta_info"]["weight_versions"], meta["weight_versions"])
        meta["output_token_logprobs_bounds"] = [0, end]
        replies[index] = frame
    assert all(reply["meta_info"]["finish_reason"] for reply in replies.values())
    return [replies[index] for index in sorted(replies)]


async def streamed(client, route=COMPLETIONS, **body):
    """The same as `whole`, by way of a stream. Not for /generate."""
    *stream, last = await events(client, route, **body, stream_options={"include_usage": True})
    assert last["choices"] == []
    once = {name: stream[0][name] for name in ("prompt_logprobs", "prompt_token_ids") if name in stream[0]}
    assert not any(name in event for name in once for event in stream[1:])
    return {"choices": fold(stream), "usage": last["usage"]} | once


async def answers(client, probes=PROBES):
    """Each probe's choices. They are asked together, and every other one as a stream."""
    asking = ((streamed if number % 2 else whole)(client, **probe) for number, probe in enumerate(probes))
    return [answer["choices"] for answer in await asyncio.gather(*asking)]


async def ending(client, **body):
    """Of a request that would go on for minutes: the error's message, or `broken`. A normal finish fails."""
    try:
        async with client.post(COMPLETIONS, json=ENDLESS | body) as response:
            text = await response.text()
    except aiohttp.ClientError:
        return "broken"
    assert '"finish_reason":"' not in text
    if body["stream"]:
        *_, text, done = text.strip().split("\n\n")
        assert done == "data: [DONE]"
    error = json.loads(text.removeprefix("data: "))["error"]
    assert error["code"] == 503
    return error["message"]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110 (what it waits for has no event)
            await asyncio.sleep(0.001)


async def metrics(client):
    async with client.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return {sample.name: sample for family in families for sample in family.samples}


async def until_metric(client, name, value, give_up=bool):
    async with asyncio.timeout(300):
        while (await metrics(client))[name].value != value and not give_up():  # noqa: ASYNC110 (another process's)
            await asyncio.sleep(0.02)


async def until_status(client, path, status, saying=""):
    """Nothing has to be listening yet."""
    last = None
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(120):
            while True:
                with contextlib.suppress(aiohttp.ClientConnectionError):
                    async with client.get(path) as response:
                        last = response.status, await response.text()
                    if last[0] == status and saying in last[1]:
                        return
                await asyncio.sleep(0.05)
    raise AssertionError(f"{path} still gives {last}")


async def audit(path, url, *flags):
    """The report of `samebit verify`."""
    verify.add_arguments(parser := argparse.ArgumentParser())
    return await verify.verify(parser.parse_args([str(path), "--url", str(url), *flags]))
