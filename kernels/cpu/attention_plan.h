// Which queries attend together. Those that read the same pages share a task, which fetches each page once.
//
// None of it changes a bit: a query's sums have one order, in any company.
#pragma once

#include <numeric>
#include <span>
#include <vector>

#include "batch.h"
#include "simd.h"

namespace ISA {

// One KV head's queries, in tasks. The other KV heads have the same.
class AttentionPlan {
 public:
  struct Query {
    int span, token, head;  // the head counts among those of one KV head
    int shared;             // how many leading pages it has in common with the query before it
  };

  AttentionPlan() = default;

  // A KV head has `group` query heads. A task has at most `most` queries, in whole `tile`s where it can.
  AttentionPlan(const Batch& batch, int group, int tile, int most) {
    // In the order of their pages, spans are beside those with which they share the most.
    std::vector<int> order(batch.spans.size()), shared(order.size() + 2);
    auto pages = [&](int span) -> auto& { return batch.spans[span].pages; };
    std::iota(order.begin(), order.end(), 0);
    std::erase_if(order, [&](int span) { return batch.spans[span].rows == 0; });
    std::sort(order.begin(), order.end(), [&](int a, int b) { return pages(a) < pages(b); });
    for (size_t i = 1; i < order.size(); i++)
      shared[i] = std::ranges::mismatch(pages(order[i]), pages(order[i - 1])).in1 - pages(order[i]).begin();

    for (size_t i = 0, first = 0; i < order.size(); i++) {
      int all = pages(order[i]).size();
      for (int query = 0; query < batch.spans[order[i]].rows * group; query++)
        queries_.push_back({order[i], query / group, query % group, query ? all : shared[i]});
      // Groups of siblings stay apart if all that they have in common is short, such as a system prompt.
      if (shared[i + 1] && 2 * shared[i + 1] >= std::max(shared[i], shared[i + 2])) continue;
      size_t tiles = ceil_div(queries_.size() - first, tile), parts = ceil_div(tiles, most / tile);
      for (size_t part = 0; part < parts; part++) starts_.push_back(first + tiles * part / parts * tile);
      first = queries_.size();
    }
    starts_.push_back(queries_.size());
  }

  int tasks() const { return starts_.size() - 1; }
  std::span<const Query> queries_of(int task) const {
    return {&queries_[starts_[task]], starts_[task + 1] - starts_[task]};
  }

 private:
  std::vector<Query> queries_;
  std::vector<size_t> starts_;  // of each task among the queries, and then their end
};

}  // namespace ISA
