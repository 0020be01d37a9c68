"""The packed masks, against the rules as they are stated."""

import random

import numpy as np

from samebit.base.generation import GenerationParams
from samebit.protocol.messages import Generate
from samebit.scheduler.grammar.interface import Mask
from samebit.scheduler.sampling.mask import TokenMask

SIZE, EOS, STOP = 19, 18, 2


def expected(request, output, text, may_end):
    params, allowed = request.params, set(range(SIZE))
    too_short = len(output) < params.min_tokens
    if text is not None:
        allowed = text - {EOS}
        too_short = too_short and bool(allowed)
        allowed |= {EOS, STOP} if may_end else set()
    allowed -= {EOS, STOP} if too_short else set()
    allowed -= {run[-1] for run in request.banned if len(run) == 1 or tuple(output[1 - len(run) :]) == run[:-1]}
    return allowed & set(params.allowed_token_ids or allowed)


def test_a_mask_is_what_its_rules_allow():
    rng = random.Random(0)
    for _ in range(300):
        runs = [(*rng.choices(range(3), k=rng.randrange(4)), rng.randrange(SIZE)) for _ in range(rng.randrange(12))]
        only = rng.choice([None, tuple(rng.sample(range(SIZE), 9))])
        params = GenerationParams(min_tokens=rng.choice([0, 4]), stop_token_ids=(STOP,), allowed_token_ids=only)
        request = Generate(0, (), params, (), end_tokens=(STOP, EOS), banned=tuple(runs))
        mask, output = TokenMask(request, SIZE), []
        for _ in range(8):
            text = rng.choice([None, set(rng.sample(range(SIZE), rng.choice([0, 1, 12])))])
            may_end = rng.random() < 0.5
            bits = sum(1 << token for token in [*(text or ()), SIZE]).to_bytes(4, "little")  # with llguidance's own end
            got = mask.after(output, None if text is None else Mask(bits, may_end))
            tokens = range(SIZE) if got is None else np.flatnonzero(np.unpackbits(got, bitorder="little"))
            assert set(tokens) == expected(request, output, text, may_end)
            output.append(rng.randrange(3))


def test_bad_words_that_the_output_does_not_begin_are_not_read_again():
    reads = []

    class Run(tuple):
        def __getitem__(self, where):
            reads.append(where)
            return super().__getitem__(where)

    runs = tuple(Run((5, token % SIZE, token // SIZE % SIZE)) for token in range(1024))
    mask = TokenMask(Generate(0, (), GenerationParams(), (), banned=runs), SIZE)
    for _ in range(2):
        reads.clear()
        assert mask.after([1, 2], None) is None
    assert not reads
