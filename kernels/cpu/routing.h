// From a router's logits to each row's experts and their weights (docs/arithmetic.md, 3.5).
#pragma once

#include <numeric>
#include <vector>

#include "simd.h"
#include "thread_pool.h"

namespace ISA {

// The fields are described in kernels/interface.py.
struct Routing {
  int top_k;
  bool softmax, normalised;
  float scale;
  int groups, top_groups;
};

// A pair is a row with one of its experts, and has the number row * top_k + slot.
class Routes {
 public:
  const int rows, top_k, count;  // `count` is the number of experts
  std::vector<int> experts;      // by pair
  std::vector<float> weights;    // by pair
  std::vector<int> order;        // the pairs, grouped by expert
  std::vector<int> starts;       // of each expert's pairs in `order`, and then their end

  // logits: [rows][count]. bias: [count], or null.
  Routes(ThreadPool& pool, const float* logits, int rows, int count, const Routing& routing, const float* bias)
      : rows(rows),
        top_k(routing.top_k),
        count(count),
        experts(rows * top_k),
        weights(rows * top_k),
        order(rows * top_k),
        starts(count + 1) {
    for_each_row(pool, rows, [&](size_t row) {
      std::vector<float> scores = score(logits + row * count, routing.softmax);
      std::vector<int> chosen = choose(scores, routing, bias);
      float total = 0;
      for (int expert : chosen) total += scores[expert];
      float divisor = routing.normalised ? total + 1e-20f : 1;
      for (int slot = 0; slot < top_k; slot++) {
        experts[row * top_k + slot] = chosen[slot];
        weights[row * top_k + slot] = scores[chosen[slot]] / divisor * routing.scale;
      }
    });

    for (int expert : experts) starts[expert]++;
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int pair = experts.size(); pair--;) order[--starts[experts[pair]]] = pair;
  }

 private:
  std::vector<float> score(const float* logits, bool softmax) const {
    std::vector<float> scores(round_up(count, LANES), -INF);
    std::copy_n(logits, count, scores.begin());
    if (!softmax) {
      for (int i = 0; i < count; i += LANES) store(&scores[i], sigmoid(load(&scores[i])));
      return scores;
    }
    float total = lane_sum(count, [&, top = *std::max_element(logits, logits + count)](int i, Floats totals) {
      store(&scores[i], exp_nonpositive(load(&scores[i]) - top));
      return totals + load(&scores[i]);
    });
    for (float& score : scores) score /= total;
    return scores;
  }

  std::vector<int> choose(const std::vector<float>& scores, const Routing& routing, const float* bias) const {
    std::vector<float> keys(count);
    for (int i = 0; i < count; i++) keys[i] = as_key(bias ? scores[i] + bias[i] : scores[i]);
    if (routing.groups == 1) return best(run(0, count), keys, top_k);

    int size = count / routing.groups;
    std::vector<float> group_keys;
    for (int first = 0; first < count; first += size) {
      std::vector<int> two = best(run(first, size), keys, 2);
      group_keys.push_back(as_key(keys[two[0]] + keys[two[1]]));
    }
    std::vector<int> open;
    for (int group : best(run(0, routing.groups), group_keys, routing.top_groups))
      for (int i = 0; i < size; i++) open.push_back(group * size + i);
    return best(std::move(open), keys, top_k);
  }

  static float as_key(float x) { return x == x ? x : -INF; }

  static std::vector<int> run(int first, int size) {
    std::vector<int> numbers(size);
    std::iota(numbers.begin(), numbers.end(), first);
    return numbers;
  }

  // The `k` with the largest keys, in rising order. Of two that tie, the lower is taken.
  static std::vector<int> best(std::vector<int> among, const std::vector<float>& keys, int k) {
    std::partial_sort(among.begin(), among.begin() + k, among.end(),
                      [&](int a, int b) { return keys[a] > keys[b] || (keys[a] == keys[b] && a < b); });
    among.resize(k);
    std::sort(among.begin(), among.end());
    return among;
  }
};

}  // namespace ISA
