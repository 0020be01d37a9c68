"""docs/arithmetic.md, line by line, behind the kernel interface. It is slow, and shares no code with the kernels.

NumPy only adds, subtracts, multiplies, divides and takes square roots here, which IEEE 754 defines to the bit.
"""

import functools
import math
from decimal import Context, Decimal
from types import SimpleNamespace

import numpy as np

from samebit.base.generation import TokenResult
from samebit.kernels.interface import PAGE_SIZE

f32, f64, u32 = np.float32, np.float64, np.uint32
INF, LARGEST = f32(np.inf), np.finfo(f32).max
hexadecimal = float.fromhex


# 1. Numbers


def fma(a, b, c):
    """The product is exact in double. The sum is rounded to odd there, after which rounding again does no harm."""
    product, addend = np.asarray(a, f64) * np.asarray(b, f64), np.asarray(c, f64)
    total = product + addend
    added = total - product
    error = (product - (total - added)) + (addend - added)
    move = np.isfinite(total) & (error != 0) & (total.view(np.int64) % 2 == 0)
    return np.where(move, np.nextafter(total, np.copysign(np.inf, error)), total).astype(f32)


def bf16(x):
    bits = np.asarray(x, f32).view(u32).astype(np.int64)
    kept, dropped = divmod(bits, 2**16)
    up = (dropped > 2**15) | ((dropped == 2**15) & (kept % 2 == 1))
    return np.where(np.isnan(x), x, ((kept + up) * 2**16).astype(u32).view(f32))


def stored(x, dtype):
    return bf16(np.asarray(x, f32)) if dtype == "bfloat16" else np.array(x, f32)


def padded(x):
    """With zeros, to a multiple of 16 along the last axis."""
    return np.concatenate([x, np.zeros((*x.shape[:-1], -x.shape[-1] % 16), f32)], axis=-1)


# 2. Functions


def lane_sum(terms, add=np.add):
    lanes, terms = np.zeros((*terms.shape[:-1], 16), f32), padded(terms)
    for first in range(0, terms.shape[-1], 16):
        lanes = add(lanes, terms[..., first : first + 16])
    for half in 8, 4, 2, 1:
        lanes = lanes[..., :half] + lanes[..., half:]
    return lanes[..., 0][()]


def exp(x):
    n = fma(x, hexadecimal("0x1.715476p0"), 3 * 2**22) - f32(3 * 2**22)
    r = fma(n, -hexadecimal("0x1.7f7d1cp-20"), fma(n, -hexadecimal("0x1.62e4p-1"), x))
    series = f32(1) / f32(5040)
    for factorial in 720, 120, 24, 6, 2, 1, 1:
        series = fma(series, r, f32(1) / f32(factorial))
    power = ((np.where(x >= -87, n, 0).astype(np.int32) + 127) << 23).view(f32)
    return np.where(x < -87, f32(0), series * power)


def sigmoid(x):
    e = exp(-abs(x))
    return np.where(x < 0, e, f32(1)) / (1 + e)


def ln(x):
    half, n = np.frexp(np.asarray(x, f64))
    above = 2 * half > hexadecimal("0x1.6a09e667f3bcdp0")
    m, n = np.where(above, half, 2 * half), np.where(above, n, n - 1)
    s, series = (m - 1) / (m + 1), 1 / 19
    for odd in range(17, 0, -2):
        series = series * (s * s) + 1 / odd
    return n * hexadecimal("0x1.62e42fefa39efp-1") + 2 * s * series


def cos_sin(x):
    n = (x * hexadecimal("0x1.45f306dc9c883p-1") + 3 * 2.0**51) - 3 * 2.0**51
    r = x
    for part in "0x1.921fbp0", "0x1.5110bp-22", "0x1.18469898cc517p-44":
        r = r - n * hexadecimal(part)
    c = s = 1
    for k in range(16, 0, -2):
        c = 1 - c * (r * r * (1 / (k * (k - 1))))
        s = 1 - s * (r * r * (1 / (k * (k + 1))))
    s, quarter = s * r, n.astype(np.int64) % 4
    return np.choose(quarter, [c, -s, -c, s]), np.choose(quarter, [s, c, -s, -c])


def polynomial(x, coefficients):
    return functools.reduce(lambda series, term: fma(series, x, f32(term)), coefficients[1:], f32(coefficients[0]))


def tanh(x):
    a = abs(x)
    e, series = (
        exp(-2 * a),
        polynomial(a * a, [f32(62) / f32(2835), f32(-17) / f32(315), f32(2) / f32(15), f32(-1) / f32(3), 1]),
    )
    return np.copysign(np.where(a < 0.25, a * series, (1 - e) / (1 + e)), x)


def soft_cap(x, cap):
    return f32(cap) * tanh(x / f32(cap))


def normal_cdf(x):
    t = 1 / (1 + f32(0.25) * abs(x))
    fit = 0.026534062, -0.15681928, 0.3045761, -0.2156844, 0.20878866, 0.02983502, 0.10456841, 0.09839649, 0.099804915
    tail = polynomial(t, fit) * t * exp(f32(-0.5) * x * x)
    return np.where(x < 0, tail, 1 - tail)


# 3. Matrices


def operand(x, dtype):
    x = stored(x, dtype)
    if dtype == "bfloat16":
        x = np.where(abs(x) < f32(2**-56), np.copysign(f32(0), x), x)
        x = np.where(abs(x) >= f32(2**64), np.copysign(INF, x), x)
    return x


def gelu(y):
    return y * sigmoid(f32(1.5957691216) * (y + f32(0.044715) * y * y * y))


def gated_clamped_silu(g, u):
    g = np.minimum(g, f32(7))
    return g * sigmoid(f32(1.702) * g) * (clip(u, 7) + 1)


def clip(x, limit):
    return np.where(abs(x) > f32(limit), np.copysign(f32(limit), x), x)


ACTIVATIONS = {
    "none": lambda y: y,
    "gelu": gelu,
    "exact_gelu": lambda y: y * normal_cdf(y),
    "sigmoid": sigmoid,
    "gated_silu": lambda g, u: g * sigmoid(g) * u,
    "gated_gelu": lambda g, u: gelu(g) * u,
    "gated_clamped_silu": gated_clamped_silu,
}


def activate(y, activation):
    return ACTIVATIONS[activation](*np.split(y, 2 if activation.startswith("gated") else 1, axis=1))


class Linear:
    def __init__(self, dtype, weight, bias=None, activation="none", whole=None):
        self.dtype, self.activation, self.weight = dtype, activation, np.array(weight)
        self.bias = np.zeros(len(weight), f32) if bias is None else np.array(bias, f32)

    def __call__(self, x, residual=None):
        x, weight = padded(operand(x, self.dtype)), padded(operand(self.weight, self.dtype))
        y = np.zeros((len(x), len(weight)), f32)
        for k in range(x.shape[1]):
            k ^= self.dtype == "bfloat16"
            y = fma(x[:, k, None], weight[:, k], y)
        y = activate(y + self.bias, self.activation)
        return y if residual is None else y + residual

    def look_up(self, ids):
        return operand(self.weight[ids], self.dtype)


def first_by_rank(keys, count):
    return np.sort(ranked(np.where(np.isnan(keys), -INF, keys))[:count])


def route_row(logits, routing, bias):
    if routing.scores == "softmax":
        e = exp(logits - logits.max())
        scores = e / lane_sum(e)
    else:
        scores = sigmoid(logits)
    keys, open_to = scores if bias is None else scores + bias, np.arange(len(scores))
    keys = np.where(np.isnan(keys), -INF, keys)
    if routing.groups > 1:
        groups = np.sort(keys.reshape(routing.groups, -1))
        open_to = open_to.reshape(groups.shape)[
            first_by_rank(groups[:, -1] + groups[:, -2], routing.top_groups)
        ].ravel()
    chosen = open_to[first_by_rank(keys[open_to], routing.top_k)]
    weights = scores[chosen]
    if routing.normalised:
        weights = weights / (functools.reduce(np.add, weights, f32(0)) + f32(1e-20))
    return chosen, weights * f32(routing.scale)


def route(logits, routing, bias=None):
    experts, weights = (np.zeros((len(logits), routing.top_k), kind) for kind in (np.int32, f32))
    for row, own in enumerate(logits):
        experts[row], weights[row] = route_row(own, routing, bias)
    return SimpleNamespace(experts=experts, weights=weights)


class Experts:
    def __init__(self, dtype, weight, bias, activation, whole, count):
        self.dtype, self.activation, self.weight, self.count = dtype, activation, np.array(weight), count
        self.bias = np.zeros(len(weight), f32) if bias is None else np.array(bias, f32)

    def pairs(self, x, experts):
        size = len(self.weight) // self.count
        y = np.zeros((len(x), size // 2 if self.activation.startswith("gated") else size), f32)
        for expert in set(experts.tolist()):
            own = slice(expert * size, (expert + 1) * size)
            linear = Linear(self.dtype, self.weight[own], self.bias[own], self.activation)
            y[experts == expert] = linear(x[experts == expert])
        return y

    def expand(self, x, routes):
        return self.pairs(x.repeat(routes.experts.shape[1], axis=0), routes.experts.ravel())

    def combine(self, x, routes, residual=None):
        results, (rows, top_k) = self.pairs(x, routes.experts.ravel()), routes.experts.shape
        y = np.zeros((rows, results.shape[1]), f32)
        for slot in range(top_k):
            y = y + routes.weights[:, slot, None] * results[slot::top_k]
        return y if residual is None else y + residual


class Vector:
    def __init__(self, weight):
        self.weight = np.array(weight, f32)

    def __call__(self):
        return self.weight


# 4. Norms


class Norm:
    def __init__(self, weight, bias, epsilon, first=0):
        self.weight, self.bias, self.epsilon = np.array(weight, f32), bias, f32(epsilon)
        self.columns = slice(first, first + self.weight.size)

    def __call__(self, rows):
        size, centred = f32(self.weight.shape[-1]), self.bias is not None
        x = rows[:, self.columns].reshape(len(rows), *self.weight.shape)
        d = x - (lane_sum(x) / size)[..., None] if centred else x
        squares = lane_sum(d, lambda lanes, terms: fma(terms, terms, lanes))
        scale = 1 / np.sqrt(squares / size + self.epsilon)
        y = d * scale[..., None] * self.weight + (self.bias if centred else f32(0))
        rows = rows.copy()
        rows[:, self.columns] = y.reshape(len(rows), self.weight.size)
        return rows


# 5. RoPE


def frequencies(rope, size):
    digits, length, tau = Context(prec=60), rope.original_max_position_embeddings, hexadecimal("0x1.921fb54442d18p2")

    def exact_ln(x):
        return float(digits.ln(Decimal(x)))

    def ramp(x, low, high):
        return min(max((x - f32(low)) / f32(high - low or 0.001), f32(0)), f32(1))

    def pair(turns):
        return size / 2 * (exact_ln(length / (turns * tau)) / exact_ln(rope.rope_theta))

    def frequency(i):
        exponent = Decimal(float(f32(2 * i) / f32(size)))
        power = f32(float(digits.exp(digits.multiply(digits.ln(Decimal(rope.rope_theta)), exponent))))
        if rope.rope_type == "longrope":
            return f32(1) / (f32(rope.short_factor[i]) * power)
        p, s = f32(1) / power, f32(rope.rope_type == "linear")
        if rope.rope_type == "llama3":
            s = f32(1) - ramp(f32(length) * p / f32(tau), rope.low_freq_factor, rope.high_freq_factor)
        elif rope.rope_type == "yarn":
            low, high = pair(rope.beta_fast), pair(rope.beta_slow)
            low, high = (math.floor(low), math.ceil(high)) if rope.truncate else (low, high)
            s = ramp(f32(i), max(low, 0), min(high, size - 1))
        return p * (f32(1) - s) + p / f32(rope.factor) * s

    scale, g = 1, 0.1 * exact_ln(max(rope.factor, 1))
    if rope.rope_type == "yarn":
        scale = (1 + g * rope.mscale) / (1 + g * rope.mscale_all_dim) if rope.mscale and rope.mscale_all_dim else 1 + g
        scale = scale * rope.attn_factor if rope.attention_factor is None else rope.attention_factor
    elif rope.rope_type == "longrope":
        scale = rope.attention_factor or math.sqrt(1 + exact_ln(max(rope.factor, 1)) / exact_ln(max(length, 2)))
    return np.array([frequency(i) for i in range(size // 2)]), scale


def rotations(frequencies, scale, positions):
    angles = positions.astype(f32)[:, None] * frequencies
    return np.concatenate(cos_sin(angles.astype(f64)), axis=1).astype(f32) * f32(scale)


def rotate(heads, rotation):
    (a, b), (cos, sin) = np.split(heads[:, : len(rotation)], 2, axis=-1), np.split(rotation, 2)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, heads[:, len(rotation) :]], axis=-1)


# 6. Attention


def attend(q, keys, values, first, cap, sinks):
    """q is [heads, size]. The keys and values are [positions, heads, size], from position `first` on."""
    scores = np.zeros(keys.shape[:2], f32)
    for d in range(q.shape[1]):
        scores = fma(q[:, d], keys[:, :, d], scores)
    scores = scores if cap is None else soft_cap(scores, cap)
    sinks = np.full(len(q), -INF) if sinks is None else sinks
    top = np.maximum(scores.max(axis=0), sinks)
    weights = exp(scores - top)
    total = lane_sum(np.concatenate([np.zeros((first, len(q)), f32), weights]).T) + exp(sinks - top)
    y = np.zeros_like(q)
    for weight, value in zip(weights, values, strict=True):
        y = fma(weight[:, None], value, y)
    return y / total[:, None]


def batch(spans, wanted, pools):
    return SimpleNamespace(
        spans=[span for span in spans for _ in span.tokens],
        tokens=np.int32([token for span in spans for token in span.tokens]),
        positions=np.int32([span.start + i for span in spans for i in range(len(span.tokens))]),
        wanted=np.array(wanted, np.intp),
        fill=lambda results: None,  # only a device that queues has tokens to fill in
    )


class Attention:
    def __init__(self, dtype, layers, heads, kv_heads, head_size, pages, sliding=False):
        self.pages_of = lambda span: list(span.window_pages if sliding else span.pages)
        self.dtype, self.heads, self.kv_heads, self.head_size = dtype, heads, kv_heads, head_size
        self.pool = np.zeros((layers, pages, PAGE_SIZE, 2, heads, head_size), f32)  # with a copy for each query head

    def __call__(self, layer, qkv, batch, scale, rotations=None, window=None, soft_cap=None, sinks=None):
        queries, y = [], []
        for row, (span, position) in enumerate(zip(batch.spans, batch.positions, strict=True)):
            q, k, v = np.split(qkv[row].reshape(-1, self.head_size), [self.heads, self.heads + self.kv_heads])
            if rotations is not None:
                q, k = rotate(q, rotations[row]), rotate(k, rotations[row])
            queries.append(q * f32(scale))
            if position >= span.stored:
                both = stored([k, v], self.dtype).repeat(self.heads // self.kv_heads, axis=1)
                self.pool[layer, self.pages_of(span)[position // PAGE_SIZE], position % PAGE_SIZE] = both
        for q, span, position in zip(queries, batch.spans, batch.positions, strict=True):
            first = max(0, position + 1 - window) if window else 0
            seen = np.concatenate(self.pool[layer, self.pages_of(span)])[first : position + 1]
            y.append(attend(q, seen[:, 0], seen[:, 1], first, soft_cap, sinks).ravel())
        return np.array(y)

    def copy_page(self, source, target):
        self.pool[:, target] = self.pool[:, source]


# 8. Logprobs and truncation


def temper(logits, temperature):
    if not (logits < INF).all() or (logits == -INF).all():
        return None
    return (logits - (logits.max() + f32(0))) / f32(temperature)


def ranked(v):
    return np.argsort(-v, kind="stable")


def total(v):
    result = 0.0
    for first in range(0, len(v), 512):
        result += float(lane_sum(exp(v[first : first + 512])))
    return result


def describe(v, token, alternatives, listed):
    logprobs, order = (v - f32(ln(total(v)))).tolist(), ranked(v).tolist()
    pairs = (tuple((one, logprobs[one]) for one in tokens) for tokens in (order[:alternatives], listed))
    return TokenResult(token, logprobs[token], order.index(token) + 1, *pairs)


def score(logits, token, alternatives, listed, temperature):
    v = temper(logits, temperature)
    return None if v is None else describe(v, token, alternatives, listed)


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


# 9. The draw


def context_hash(tokens):
    return functools.reduce(lambda h, token: (h * 0x0DE6A3B19C4752F5 + token + 1) % (2**61 - 1), tokens, 0)


def mix64(x):
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def mix32(x):
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x ^ x >> 16


def gumbel_noise(seed, context, size):
    high, low = divmod(mix64(mix64(seed) ^ context), 2**32)
    bits = np.array([mix32((mix32(token ^ low) + high) % 2**32) for token in range(size)], f64)
    return -ln(-ln(1 - (bits + 0.5) / 2**32))


def adjust(logits, draw):
    v, params = logits.copy(), draw.params
    for token, bias in zip(*draw.bias or ((), ()), strict=True):
        v[token] += bias
    if draw.allowed is not None:
        v[np.unpackbits(draw.allowed, count=len(v), bitorder="little") == 0] = -INF
    for token, count in zip(*draw.history or ((), ()), strict=True):
        if (x := v[token]) != -INF:
            x = x / f32(params.repetition_penalty) if x > 0 else x * f32(params.repetition_penalty)
            if count > 0:
                x -= f32(params.frequency_penalty) * count + f32(params.presence_penalty)
            v[token] = np.clip(x, -LARGEST, LARGEST)
    return v


def sample(logits, draw):
    params = draw.params
    greedy = f32(params.temperature) == 0
    temperature = 1 if greedy else params.temperature
    if not (logits < INF).all() or (v := temper(adjust(logits, draw), temperature)) is None:
        return None
    if greedy:
        v = keep_best(v, 1)
    if f32(params.min_p) > 0:
        v = np.where(v < f32(ln(f32(params.min_p))), -INF, v)
    if params.top_k > 0:
        v = keep_best(v, params.top_k)
    if f32(params.top_p) < 1:
        v = keep_top_p(v, f32(params.top_p))
    token = int(np.argmax(v + gumbel_noise(draw.seed, draw.context_hash, len(v))))
    if params.logprobs is None:
        return TokenResult(token)
    report = token, params.logprobs, params.listed_tokens
    if params.logprobs_mode == "processed":
        return describe(v, *report)
    return score(logits, *report, 1 if params.logprobs_mode == "raw" else temperature)


class ReferenceKernels:
    name = "reference"

    def __init__(self, dtype):
        self.linear, self.experts, self.attention = (
            functools.partial(kind, dtype) for kind in (Linear, Experts, Attention)
        )
        self.vector, self.batch, self.route = Vector, batch, route
        self.activate, self.multiply, self.clip, self.soft_cap = activate, np.multiply, clip, soft_cap

    def rms_norm(self, weight, epsilon, first=0, for_matmul=True):
        return Norm(weight, None, epsilon, first)

    def layer_norm(self, weight, bias, epsilon):
        return Norm(weight, np.array(bias, f32), epsilon)

    def write_weight(self, layer, first, weight):
        layer.weight = layer.weight.astype(f32)
        layer.weight[first : first + len(weight)] = weight

    def write_bias(self, layer, first, bias):
        layer.bias[first : first + len(bias)] = bias

    def rope(self, frequencies, scale):
        return functools.partial(rotations, frequencies, scale)

    def scale(self, x, factor):
        return x * f32(factor)

    def columns(self, x, runs):
        return x[:, [column for run in runs for column in run]]

    def download(self, arrays):
        stacked = np.array(arrays).swapaxes(0, 1)
        return lambda: stacked

    def logprobs(self, logits, tokens, temperature):
        results = (score(row, token, 0, (), temperature) for row, token in zip(logits, tokens.tolist(), strict=True))
        return np.array([result.logprob if result else np.nan for result in results], f32)

    def query(self, scores, draws):
        def answer(logits):
            scored = [score(logits[s.row], s.token, s.alternatives, s.listed, s.temperature) for s in scores]
            drawn = [sample(logits[draw.row], draw) for draw in draws]
            return SimpleNamespace(wait=lambda: (scored, drawn))

        return answer
