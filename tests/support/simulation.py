"""The simulations' random requests, and their readers, which check each answer against that of its request alone."""

import asyncio

from msgspec.structs import replace

from samebit.base.errors import RequestError
from samebit.protocol.grammar import Format, Grammar
from samebit.protocol.messages import merge

from support.requests import alone, check_ranges, expected_routes, request, tokens

CURSED = 255  # the model raises on any step that reads this token at the start of a prompt
GRAMMAR = Grammar({"answer": Format("regex", "[a-z€]{5,10}(012[34]5){2,5}", "regex")})  # its end can be guessed


def random_request(rng, label, routed, adapter):
    def prompt():
        shared = tokens(rng.choice([0, 16, 31, 32, 64]), rng.randrange(2))
        return shared + tuple(token % CURSED for token in tokens(rng.randint(1, 18), rng.randrange(3)))

    kind = rng.choice(
        [
            {"stop": ("a", "e", "ti", "weed"), "ignore_eos": rng.random() < 0.5},
            {"allowed_token_ids": (97, 98), "logit_bias": ((97, 4.0),)},  # which speculation guesses at
            {"frequency_penalty": 0.5, "top_k": 5, "logprobs_mode": "processed"},
            {"grammar": GRAMMAR, "ignore_eos": False},
            {},
        ]
    )
    return request(
        *(prompt() for _ in range(rng.randint(1, 2))),
        *[(CURSED, 1)] * (rng.random() < 0.08),
        n=rng.choice([1, 1, 1, 3, 6]),
        seed=rng.randrange(3),
        max_tokens=rng.choice([0, 1, 20, 45]),
        prompt_logprobs=rng.choice([None, 0, 2]),
        priority=rng.choice([0, 0, 0, -1, 1]),
        label=label,
        return_routed_experts=routed,
        adapter=adapter,
        **kind,
    )


class Reader:
    def __init__(self, sent, stream, stack):
        self.sent, self.stream, self.stack = sent, stream, stack
        self.chunks = [[] for _ in stream.choices]

    def read(self):
        for chunk in self.stream._take(self.stream._backlog):
            own = self.chunks[chunk.choice]
            assert chunk.start == (own[-1].end if own else 0) and chunk.end - chunk.start == len(chunk.results)
            assert not (own and own[-1].finish_reason)
            own.append(chunk)

    async def has_a_siblings_scores(self, number, version):
        return False

    async def check(self, seen):
        self.read()
        try:
            await asyncio.wait_for(self.stream.whole(), 1)
        except RequestError:
            assert (CURSED, 1) in self.sent.prompts
            return seen.update(["failed"])
        solos = {}
        for number, (choice, own) in enumerate(zip(self.stream.choices, self.chunks, strict=True)):
            got = replace(merge(own), request=0)
            first, *later = got.weight_versions or [None]
            version = first.version if first else choice.weight_version or "default"
            solos[version] = solos.get(version) or await alone(self.sent, version)
            own_scores, solo = (part[number] for part in solos[version])
            if first and await self.has_a_siblings_scores(number, version):
                assert got.fingerprint is None and got.results[: first.end] == solo.results[: first.end]
            elif later:
                assert got.results[: first.end] == solo.results[: first.end]
                params = self.sent.params  # with these, what was said before counts as more than context
                if not (self.sent.grammar or params.stop or params.frequency_penalty):
                    await check_ranges(self.sent, choice, got)
                    seen.update(["updated"])
            elif got.finish_reason == "abort":
                assert got.results == solo.results[: got.end] and solo.text.startswith(got.text)
            else:
                assert (choice.scores, got) == (own_scores, solo)
            if choice.routes and (routes := choice.routes.array()) is not None and not later and version == "default":
                assert routes.tolist() == expected_routes([*choice.prompt.tokens, *(r.token for r in got.results)])
                seen.update(["routed"])
            seen.update([got.finish_reason])
