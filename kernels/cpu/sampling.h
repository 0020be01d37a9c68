// Scoring a given token and drawing a new one. Both report through `describe`, which is why they agree to the bit.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "distribution.h"

namespace ISA {

enum class LogprobsMode { raw, tempered, processed };

// The fields of Score and Draw are described in kernels/interface.py.
struct Report {
  int alternatives;
  std::vector<int> listed;
  bool entropy;
};

struct Score {
  int row, token;
  Report report;
  float temperature;
  std::span<const int32_t> support;  // empty for all tokens
};

struct PerToken {
  std::span<const int32_t> tokens;
  const float* values = nullptr;
};

struct Draw {
  int row;
  uint64_t seed, context_hash;
  float temperature, top_p, min_p;
  int top_k;
  float repetition_penalty, frequency_penalty, presence_penalty;
  PerToken bias, history;
  const uint8_t* allowed;
  LogprobsMode mode;
  std::optional<Report> report;
  bool support, support_logprobs;
};

struct Support {
  std::vector<int32_t> tokens;
  float logprob;
  std::vector<float> logprobs;
};

struct TokenResult {
  int token;
  std::optional<float> logprob;
  int rank = 0;
  std::vector<Candidate> alternatives, listed;
  std::optional<float> entropy;
  std::optional<Support> support;
};

inline TokenResult describe(Distribution& distribution, int token, const Report& report) {
  float log_total = distribution.log_total();
  TokenResult result;
  result.token = token;
  result.logprob = distribution[token] - log_total;
  result.rank = distribution.rank(token);
  result.alternatives = distribution.top(report.alternatives);
  for (Candidate& alternative : result.alternatives) alternative.value -= log_total;
  for (int listed : report.listed) result.listed.push_back({listed, distribution[listed] - log_total});
  if (report.entropy) result.entropy = distribution.entropy();
  return result;
}

inline Support support_of(Distribution& distribution, int token, bool with_logprobs) {
  float log_total = distribution.log_total();
  Support support{distribution.support(), distribution[token] - log_total, {}};
  if (with_logprobs)
    for (int kept : support.tokens) support.logprobs.push_back(distribution[kept] - log_total);
  return support;
}

inline std::optional<TokenResult> score(const float* logits, int size, const Score& query) {
  thread_local Distribution distribution;
  if (!distribution.assign(logits, size)) return std::nullopt;
  if (!query.support.empty()) distribution.keep_listed(query.support);
  if (!distribution.temper(query.temperature)) return std::nullopt;
  return describe(distribution, query.token, query.report);
}

// SplitMix64's output function and MurmurHash3's finaliser: each input bit flips about half of the output.
inline uint64_t mix64(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}
ALWAYS_INLINE Words mix32(Words x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// The random bits of a vector of tokens: a function of the key and a token's id alone (docs/arithmetic.md, 9).
ALWAYS_INLINE Words noise_bits(int first, uint64_t key) {
  return mix32(mix32((Words)(lane_numbers() + first) ^ uint32_t(key)) + uint32_t(key >> 32));
}

// With u = (bits + 1/2) / 2^32, the noise -ln(-ln(1 - u)) is below -ln(u). A float's bits, read as a number, are a
// little under its logarithm. So this is more than value + noise, with room for rounding.
ALWAYS_INLINE Floats noisy_bounds(Floats values, Words bits) {
  Floats scaled = __builtin_convertvector((Ints)(bits >> 1), Floats) + 0.25f;  // at most u * 2^31
  Floats logs = __builtin_convertvector((Ints)scaled - ((127 + 31) << 23), Floats) * float(M_LN2 / (1 << 23));
  return values - logs + 0.01f;
}

// argmax(value + Gumbel noise). In each run of tokens it goes from the highest bound down, as long as one may win. That
// spares nearly every token its two logarithms.
inline int gumbel_argmax(std::span<const float> values, uint64_t key) {
  constexpr int RUN = 1024;
  int winner = 0;
  double best = -INF;
  for (int first = 0, size = values.size(); first < size; first += RUN) {
    const int count = std::min(RUN, size - first);
    float bounds[RUN];
    Floats tops = splat(-INF);
    for (int i = 0; i < count; i += LANES) {
      store(bounds + i, noisy_bounds(load(&values[first + i]), noise_bits(first + i, key)));
      tops = larger(tops, load(bounds + i));
    }
    for (float top; (top = max_lane(std::exchange(tops, splat(-INF)))) > float(best);)
      for (int i = 0; i < count; i += LANES) {
        Floats own = load(bounds + i);
        for_each_lane(own == top, [&](int lane) {
          int token = first + i + lane;
          double noisy = values[token] - logarithm(-logarithm(1 - (noise_bits(token, key)[0] + 0.5) * 0x1p-32));
          if (noisy > best || (noisy == best && token < winner)) best = noisy, winner = token;
        });
        tops = larger(tops, own < top ? own : splat(-INF));
      }
  }
  return winner;
}

inline void penalise(Distribution& logits, const Draw& draw) {
  constexpr float LARGEST = std::numeric_limits<float>::max();
  for (size_t i = 0; i < draw.history.tokens.size(); i++) {
    int token = draw.history.tokens[i];
    if (logits[token] == -INF) continue;
    float logit = logits[token];
    logit = logit > 0 ? logit / draw.repetition_penalty : logit * draw.repetition_penalty;
    if (float count = draw.history.values[i]; count > 0)
      logit -= draw.frequency_penalty * count + draw.presence_penalty;
    logits[token] = std::clamp(logit, -LARGEST, LARGEST);
  }
}

inline std::optional<TokenResult> sample(const float* logits, int size, const Draw& draw) {
  thread_local Distribution distribution;
  if (!distribution.assign(logits, size)) return std::nullopt;
  for (size_t i = 0; i < draw.bias.tokens.size(); i++) distribution[draw.bias.tokens[i]] += draw.bias.values[i];
  if (draw.allowed) distribution.keep_allowed(draw.allowed);
  penalise(distribution, draw);
  bool greedy = draw.temperature == 0;
  float temperature = greedy ? 1 : draw.temperature;
  if (!distribution.temper(temperature)) return std::nullopt;

  int token;
  if (greedy) {
    token = distribution.top(1)[0].token;
  } else {
    if (draw.min_p > 0) distribution.keep_min_p(draw.min_p);
    if (draw.top_k > 0 && draw.top_k < size) distribution.keep_top_k(draw.top_k);
    if (draw.top_p < 1) distribution.keep_top_p(draw.top_p);
    token = gumbel_argmax(distribution.padded(), mix64(mix64(draw.seed) ^ draw.context_hash));
  }

  bool processed = draw.mode == LogprobsMode::processed;
  std::optional<TokenResult> result(std::in_place);
  result->token = token;
  if (draw.report && !processed) {
    float reported = draw.mode == LogprobsMode::raw ? 1 : temperature;
    bool cut = !greedy && (draw.min_p > 0 || draw.top_k > 0 || draw.top_p < 1);
    bool changed = draw.bias.values || draw.allowed || draw.history.values;
    // Otherwise the distribution at hand is the very one that scoring would build.
    if (cut || changed || reported != temperature)
      result = score(logits, size, {draw.row, token, *draw.report, reported, {}});
    else
      result = describe(distribution, token, *draw.report);
  }
  if (greedy && (processed || draw.support)) distribution.keep_down_to({token, 0});
  if (draw.report && processed) result = describe(distribution, token, *draw.report);
  if (draw.support && result) result->support = support_of(distribution, token, draw.support_logprobs);
  return result;
}

}  // namespace ISA
