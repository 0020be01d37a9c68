// One row of logits as a distribution: tempering, truncation and logprobs, none of which sorts the vocabulary.
// One thread handles a whole row, in order of token id. Equal values rank by lower id (docs/arithmetic.md, 8).
#pragma once

#include <span>
#include <vector>

#include "elementary.h"
#include "simd.h"

namespace ISA {

struct Candidate {
  int token;
  float value;
  bool outranks(const Candidate& other) const {
    return value > other.value || (value == other.value && token < other.token);
  }
};

class Distribution {
 public:
  // False if a logit is NaN or +inf.
  bool assign(const float* logits, int size) {
    size_ = size;
    values_.resize(round_up(size, LANES));
    Ints bad{};
    transform([&](int first, Floats) {
      prefetch_to_l2(reinterpret_cast<const char*>(logits + first) + 4096);
      Floats v = lane_numbers() < size - first ? load_up_to(logits + first, size - first) : splat(-INF);
      bad |= ~(v < INF);
      return v;
    });
    return !any(bad);
  }

  float& operator[](int token) { return values_[token]; }
  std::span<const float> padded() const { return values_; }  // to whole vectors, with -inf

  // Calls body(first token, values). Lanes past the vocabulary are -inf.
  template <class Body>
  ALWAYS_INLINE void for_each_vector(Body body) const {
    const float* values = values_.data();
    for (int i = 0, size = size_; i < size; i += LANES) body(i, load(values + i));
  }

  // Masks each token whose bit is clear. Token i is bit i % 8 of byte i / 8.
  void keep_allowed(const uint8_t* bits) {
    transform([&](int first, Floats v) {
      int word = 0;
      for (int byte = first / 8; byte * 8 < std::min(first + LANES, size_); byte++)
        word |= bits[byte] << (byte - first / 8) * 8;
      Ints words = Ints{} + (word >> first % 8);
      return (words >> lane_numbers() & 1) != 0 ? v : splat(-INF);
    });
  }

  // Masks all other tokens.
  void keep_listed(std::span<const int32_t> tokens) {
    std::vector<uint8_t> bits((size_ + 7) / 8);
    for (int token : tokens) bits[token / 8] |= 1 << token % 8;
    keep_allowed(bits.data());
  }

  // value = (value - max) / temperature, which all that follows relies on. Subtracting first means that no
  // temperature overflows. False if no token is left, or a bias has made a value NaN or +inf.
  bool temper(float temperature) {
    Floats tops = splat(-INF);
    for_each_vector([&](int, Floats v) { tops = larger(tops, v < INF ? v : splat(INF)); });
    float top = max_lane(tops);
    if (!std::isfinite(top)) return false;
    transform([=](int, Floats v) { return temperature == 1 ? v - top : (v - top) / temperature; });
    return true;
  }

  void keep_min_p(float min_p) { keep_down_to({size_, float(logarithm(min_p))}); }
  void keep_top_k(int k) {
    if (k <= FEW) return keep_down_to(top(k).back());
    keep_leading([](Floats) { return splat(1); }, k, -INF);
  }
  void keep_top_p(float top_p) {
    // Together, the tokens below the floor weigh less than what is cut off. So none of them is kept.
    double all = total(), floor = logarithm((1 - top_p) * all / size_) - 0.01;
    keep_leading([](Floats v) { return exp_nonpositive(v); }, top_p * all, floor);
  }

  // Subtracting this from a value gives its logprob.
  float log_total() const { return logarithm(total()); }

  float entropy() const {
    double all = total(), mean = sum([](Floats v) { return v > -INF ? v * exp_nonpositive(v) : Floats{}; }) / all;
    return logarithm(all) - mean;
  }

  // The tokens that are not masked, by id.
  std::vector<int32_t> support() const {
    std::vector<int32_t> tokens;
    for_each_vector(
        [&](int first, Floats v) { for_each_lane(v > -INF, [&](int lane) { tokens.push_back(first + lane); }); });
    return tokens;
  }

  // The token's place in the order that `top` follows, from 1.
  int rank(int token) const {
    float own = values_[token];
    Ints ahead{};
    for_each_vector([&](int first, Floats v) { ahead -= (v > own) | ((v == own) & (lane_numbers() + first < token)); });
    int rank = 1;
    for (int lane = 0; lane < LANES; lane++) rank += ahead[lane];
    return rank;
  }

  // The k best, best first.
  std::vector<Candidate> top(int k) const {
    k = std::min(k, size_);
    std::vector<Candidate> best;
    if (k == 0) return best;
    best.reserve(k + 1);
    float floor = floor_of_top(k);  // whatever is lower cannot be among them
    for_each_vector([&](int first, Floats v) {
      for_each_lane(v >= floor, [&](int lane) {
        Candidate candidate{first + lane, values_[first + lane]};
        best.insert(std::upper_bound(best.begin(), best.end(), candidate, by_rank), candidate);
        if (int(best.size()) > k) best.pop_back();
        if (int(best.size()) == k) floor = std::max(floor, std::nextafter(best.back().value, INF));
      });
    });
    return best;
  }

  // Masks every token that ranks below `last`.
  void keep_down_to(Candidate last) {
    transform([&](int first, Floats v) {
      Ints kept = (v > last.value) | ((v == last.value) & (lane_numbers() + first <= last.token));
      return kept ? v : splat(-INF);
    });
  }

 private:
  static constexpr int FEW = 100;  // so many of the best are found sooner by insertion

  static bool by_rank(const Candidate& a, const Candidate& b) { return a.outranks(b); }

  // A value that at least k tokens reach, from the best of each lane among the first tokens. It spares most insertions.
  float floor_of_top(int k) const {
    Floats tops = splat(-INF);
    for (int i = 0; i < std::min(size_, 1024); i += LANES) tops = larger(tops, load(&values_[i]));
    Ints reached{};  // by how many lanes each one's value is
    for (int lane = 0; lane < LANES; lane++) reached -= tops[lane] >= tops;
    return max_lane(reached >= k ? tops : splat(-INF));
  }

  template <class Map>
  ALWAYS_INLINE void transform(Map map) {
    float* values = values_.data();
    for_each_vector([&](int first, Floats v) { store(values + first, map(first, v)); });
  }

  // Short runs add up in float and the runs in double, so that a large vocabulary's tail is not rounded away.
  template <class Term>
  ALWAYS_INLINE double sum(Term term) const {
    constexpr int RUN = 512;
    double result = 0;
    for (int first = 0; first < size_; first += RUN)
      result += lane_sum(std::min(RUN, size_ - first),
                         [&](int i, Floats sums) { return sums + term(load(&values_[first + i])); });
    return result;
  }

  double total() const {
    return sum([](Floats v) { return exp_nonpositive(v); });
  }

  // Keeps the fewest best tokens, at least one, whose weights reach `target`. Only those above `floor` can be among
  // them. A histogram finds the bin in which that happens, and only that bin is sorted.
  template <class Weigh>
  void keep_leading(Weigh weigh, double target, float floor) {
    constexpr int BINS = 2048, BINS_PER_NAT = 64;
    auto bins_of = [](Floats v) {
      return __builtin_convertvector(-larger(v * float(BINS_PER_NAT), splat(1 - BINS)), Ints);
    };
    double histogram[BINS + LANES] = {};
    for_each_vector([&](int, Floats v) {
      if (!any(v > floor)) return;
      // The others go to spare bins, since a loop over only some lanes is hard to predict.
      Ints bins = v > floor ? bins_of(v) : lane_numbers() + BINS;
      Floats weights = weigh(v);
#pragma GCC unroll 16
      for (int lane = 0; lane < LANES; lane++) histogram[bins[lane]] += weights[lane];
    });
    int bin = 0;
    double reached = 0;
    while (bin < BINS - 1 && reached + histogram[bin] < target) reached += histogram[bin++];

    std::vector<Candidate> border;
    for_each_vector([&](int first, Floats v) {
      for_each_lane((bins_of(v) == bin) & (v > floor), [&](int lane) { border.push_back({first + lane, v[lane]}); });
    });
    std::sort(border.begin(), border.end(), by_rank);
    for (const Candidate& candidate : border) {
      reached += weigh(splat(candidate.value))[0];
      if (reached >= target || &candidate == &border.back()) return keep_down_to(candidate);
    }
  }

  std::vector<float> values_;
  int size_ = 0;
};

}  // namespace ISA
