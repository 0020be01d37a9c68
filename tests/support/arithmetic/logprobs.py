"""8. Logprobs and truncation."""

import numpy as np

from samebit.base.generation import PAIR, Support, TokenResult

from support.arithmetic.functions import exp, lane_sum, ln
from support.arithmetic.numbers import INF, f32


def temper(logits, temperature):
    if not (logits < INF).all() or (logits == -INF).all():
        return None
    return (logits - (logits.max() + f32(0))) / f32(temperature)


def ranked(v):
    return np.argsort(-v, kind="stable")


def sum_in_runs(terms):
    result = 0.0
    for first in range(0, len(terms), 512):
        result += float(lane_sum(terms[first : first + 512]))
    return result


def total(v):
    return sum_in_runs(exp(v))


def entropy(v):
    mean = sum_in_runs(np.where(v > -INF, v * exp(v), f32(0))) / total(v)
    return float(f32(ln(total(v)) - mean))


def support(v, token, with_logprobs):
    logprobs, tokens = v - f32(ln(total(v))), np.int32(np.flatnonzero(v > -INF))
    return Support(tokens.tobytes(), float(logprobs[token]), logprobs[tokens].tobytes() if with_logprobs else b"")


def describe(v, token, alternatives, listed, with_entropy):
    logprobs, order = (v - f32(ln(total(v)))).tolist(), ranked(v).tolist()
    best = b"".join(PAIR.pack(one, logprobs[one]) for one in order[:alternatives])
    others = tuple((one, logprobs[one]) for one in listed)
    return TokenResult(
        token, logprobs[token], order.index(token) + 1, best, others, entropy(v) if with_entropy else None
    )


def score(logits, token, alternatives, listed, with_entropy, temperature, kept=None):
    if kept is not None:
        logits = np.where(np.isin(np.arange(len(logits)), kept) | ~(logits < INF), logits, -INF)
    v = temper(logits, temperature)
    return None if v is None else describe(v, token, alternatives, listed, with_entropy)


def keep_best(v, count):
    kept = v.copy()
    kept[ranked(v)[count:]] = -INF
    return kept


def keep_top_p(v, p):
    whole = total(v)
    target, floor = float(p) * whole, f32(ln(float(f32(1) - p) * whole / len(v)) - 0.01)
    weights, bins = exp(v).tolist(), np.minimum(v * -64, 2047).astype(int)
    masses = [0.0] * 2048
    for token in np.flatnonzero(v > floor):
        masses[bins[token]] += weights[token]
    border, reached = 0, 0.0
    while border < 2047 and reached + masses[border] < target:
        border, reached = border + 1, reached + masses[border]
    count = len(v)
    for rank, token in enumerate(ranked(v), start=1):
        if bins[token] == border and v[token] > floor:
            count, reached = rank, reached + weights[token]
            if reached >= target:
                break
    return keep_best(v, count)
