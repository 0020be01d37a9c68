"""An exception that one request causes, anywhere on its way, fails that request and no other."""

import pytest

from samebit.base.errors import RequestError
from samebit.detokenizer.chunker import Chunker
from samebit.detokenizer.detokenizer import Detokenizer
from samebit.frontend.routes.completions import _Completion
from samebit.scheduler.sampling.sampler import Sampler, SamplingRules
from samebit.tokenizer_manager.stream import OutputStream

from support.client import events, whole
from support.requests import alone, answer, request, tokens
from support.scripted import Ring, ScriptedRunner

SECRET = "the words of a prompt"
MARK = 17  # the max_tokens of the request that is to fail. A draw knows it by its top_k


class PanicException(BaseException):
    """As Rust libraries raise it."""


def marked(params):
    return params.max_tokens == MARK


PLACES = {
    "opening": (SamplingRules, "__init__", lambda rules, sent, *_: marked(sent.params)),
    "asking": (Sampler, "draws", lambda sampler, *_: marked(sampler._rules.params) and len(sampler.output) == 1),
    "accepting": (Sampler, "accept", lambda sampler, _: marked(sampler._rules.params) and len(sampler.output) == 3),
    "forking": (Sampler, "siblings", lambda sampler, _: marked(sampler._rules.params)),
    "the model": (ScriptedRunner, "_compute", lambda _, forward, __: any(s.start == 43 for s in forward.spans)),
    "the sampler": (ScriptedRunner, "_draw", lambda _, __, draw: draw.params.top_k == MARK),
    "starting to decode": (Detokenizer, "_start", lambda self, sent: marked(self.requests[sent.request].opened.params)),
    "decoding": (Chunker, "feed", lambda chunker, sampled: marked(chunker._params) and sampled.position == 3),
}


def break_at(monkeypatch, owner, name, applies, kind=KeyError):
    real = getattr(owner, name)

    def broken(*arguments):
        if applies(*arguments):
            raise kind(SECRET)
        return real(*arguments)

    monkeypatch.setattr(owner, name, broken)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kind", [KeyError, PanicException])
@pytest.mark.parametrize("place", PLACES)
async def test_in_the_scheduler_or_the_detokenizer(monkeypatch, caplog, place, kind, overlap):
    ring, others = Ring(overlap=overlap), [request(tokens(5 + i, i), n=3, max_tokens=9) for i in range(2)]
    expected = [await alone(other) for other in others]
    break_at(monkeypatch, *PLACES[place], kind)
    async with (
        ring.manager.generate(others[0]) as before,
        ring.manager.generate(request(tokens(41, 9), n=2, max_tokens=MARK, top_k=MARK)) as failing,
        ring.manager.generate(others[1]) as after,
    ):
        ring.drain()
        ring.assert_empty()
        assert [answer(stream, await stream.whole()) for stream in (before, after)] == expected
        with pytest.raises(RequestError, match="internal error"):
            await failing.whole()
    assert kind.__name__ in caplog.text and "in broken" in caplog.text and SECRET not in caplog.text


@pytest.mark.parametrize("overlap", [False, True])
async def test_a_step_that_fails_only_for_its_size_fails_nobody_and_is_logged(monkeypatch, caplog, overlap):
    ring, requests = Ring(overlap=overlap), [request(tokens(5, seed), n=2) for seed in range(3)]
    expected = [await alone(sent) for sent in requests]
    break_at(monkeypatch, ScriptedRunner, "_compute", lambda _, forward, __: len(forward.spans) > 2, MemoryError)
    assert [answer(*result) for result in await ring.run(*requests)] == expected
    assert "a step failed" in caplog.text and "a request failed" not in caplog.text


async def test_a_device_that_fails_every_step_ends_the_scheduler(ring, monkeypatch, caplog):
    break_at(monkeypatch, ScriptedRunner, "_compute", lambda *_: True)
    with pytest.raises(KeyError):
        await ring.run(request(tokens(5)))


@pytest.mark.parametrize(("owner", "name"), [(OutputStream, "put"), (_Completion, "choice")])
async def test_in_the_first_process(ring, client, monkeypatch, caplog, owner, name):
    body = {"prompt": "Sea", "seed": 1, "max_tokens": 4, "ignore_eos": True}
    expected = (await whole(client, **body))["choices"]
    break_at(monkeypatch, owner, name, lambda _, chunk: chunk.choice == 1)
    response = await client.post("/v1/completions", json=body | {"n": 2})
    assert response.status == 500 and SECRET not in await response.text()
    assert (await events(client, **body, n=2))[-1]["error"]["code"] == 500
    assert (await whole(client, **body))["choices"] == expected
    assert "KeyError" in caplog.text and SECRET not in caplog.text
