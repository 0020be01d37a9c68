// Causal attention over paged keys and values. Prefill and decode are the same code, and both read from the pages.
//
// The order of each sum depends on the query's position alone (docs/arithmetic.md, 6).
#pragma once

#include "attention_plan.h"
#include "attention_task.h"
#include "contents.h"
#include "memory.h"
#include "rope.h"
#include "thread_pool.h"

namespace ISA {

// How a layer's products of queries and keys become weights.
struct Scoring {
  float scale;
  int window;          // a query sees so many positions, its own included
  float cap;           // or 0 for none
  const float* sinks;  // [heads], or null
};

template <class T>
class Attention {
 public:
  const int layers, heads, kv_heads, head_size, pages;

  Attention(ThreadPool& pool, int layers, int heads, int kv_heads, int head_size, int pages)
      : layers(layers),
        heads(heads),
        kv_heads(kv_heads),
        head_size(head_size),
        pages(pages),
        pool_(pool),
        width_(round_up(head_size, LANES)),
        storage_(map_zeroed(size_t(layers) * kv_heads * 2 * pages * block_size() * sizeof(T))) {}

  void copy_page(int from, int to) {
    for (size_t part = 0; part < size_t(layers) * kv_heads * 2; part++)
      std::memmove(blocks(part) + to * block_size(), blocks(part) + from * block_size(), block_size() * sizeof(T));
  }

  int places() const { return pages; }
  size_t plain_size() const { return size_t(kv_heads) * layers * 2 * PAGE * head_size; }

  // plain: [kv_heads][layers][2][PAGE][head_size].
  template <class Plain>
  void transfer(int page, Plain* plain) {
    for (int head = 0; head < kv_heads; head++)
      for (int layer = 0; layer < layers; layer++, plain += 2 * PAGE * head_size) {
        transfer_columns(keys(layer, head) + page * block_size(), plain, head_size);
        transfer_rows(values(layer, head) + page * block_size(), width_, plain + PAGE * head_size, head_size);
      }
  }

  // qkv: [rows][heads + 2 * kv_heads][head_size], rotated in place. rotations: [rows][rotated], or null.
  // y: [rows][heads][head_size].
  void apply(int layer, const Batch& batch, float* qkv, const float* rotations, int rotated, const Scoring& scoring,
             float* y) {
    const Step step{layer, batch, qkv, scoring, y};
    // By KV head, as the tasks after it are, so that a thread mostly reads what it wrote itself.
    size_t rows = batch.tokens.size();
    for_each_row(pool_, kv_heads * rows, [&](size_t number) {
      size_t kv_head = number / rows, row = number % rows;
      float* queries = qkv + row * qkv_size() + kv_head * group() * head_size;
      float *key = qkv + row * qkv_size() + (heads + kv_head) * head_size, *value = key + kv_heads * head_size;
      if (row + 1 < rows) {
        prefetch_all<true>(queries + qkv_size(), group() * head_size);
        prefetch_all<true>(key + qkv_size(), head_size);
        prefetch_all(value + qkv_size(), head_size);
      }
      if (rotations) {
        for (int head = 0; head < group(); head++)
          rotate(queries + head * head_size, rotations + row * rotated, rotated);
        rotate(key, rotations + row * rotated, rotated);
      }
      store_position(step, kv_head, row, key, value);
    });

    if (planned_ != batch.number) {
      int most = std::clamp<size_t>(rows * heads / (TASKS_PER_THREAD * pool_.threads()), TILE, MOST_QUERIES);
      plan_ = AttentionPlan(batch, group(), TILE, most);
      planned_ = batch.number;
    }
    pool_.run(kv_heads * plan_.tasks(), [&](int number) { run_task(step, number); });
  }

 private:
  static constexpr int TILE = AttentionTask<T>::MOST_ROWS, MOST_QUERIES = 48;  // of a task
  static constexpr int TASKS_PER_THREAD = 3;  // tasks get smaller where there would be fewer

  struct Step {
    int layer;
    const Batch& batch;
    const float* qkv;
    const Scoring& scoring;
    float* y;
  };

  int group() const { return heads / kv_heads; }

  Query query_of(const Step& step, int kv_head, const AttentionPlan::Query& planned) const {
    const Batch::Span& span = step.batch.spans[planned.span];
    size_t row = span.first_row + planned.token, head = kv_head * group() + planned.head;
    int end = span.start + planned.token + 1;
    return {.in = step.qkv + row * qkv_size() + head * head_size,
            .out = step.y + (row * heads + head) * head_size,
            .table = span.pages.data(),
            .shared = planned.shared,
            .begin = std::max(0, end - step.scoring.window),
            .end = end,
            .sink = step.scoring.sinks ? step.scoring.sinks[head] : -INF};
  }

  void run_task(const Step& step, int number) const {
    int each = plan_.tasks(), kv_head = number / each, next = (number + 1) % (kv_heads * each);
    Query queries[MOST_QUERIES];
    size_t count = 0;
    for (const auto& planned : plan_.queries_of(number % each)) queries[count++] = query_of(step, kv_head, planned);

    const Query following = query_of(step, next / each, plan_.queries_of(next % each)[0]);
    const void* upcoming[Lookahead::DISTANCE];
    for (int i = 0; i < Lookahead::DISTANCE; i++) {
      int page = following.table[std::min(following.begin + i * PAGE, following.end - 1) / PAGE];
      upcoming[i] = keys(step.layer, next / each) + page * block_size();
    }
    thread_local AttentionTask<T> task;
    task.run({keys(step.layer, kv_head), values(step.layer, kv_head), head_size, width_}, {queries, count},
             step.scoring.scale, step.scoring.cap, upcoming);
  }

  // Each (layer, KV head, page) has a block of keys, [head_size][PAGE], and one of values, [PAGE][width_].
  size_t block_size() const { return size_t(PAGE) * width_; }
  T* blocks(size_t part) const { return reinterpret_cast<T*>(storage_.get()) + part * pages * block_size(); }
  T* keys(int layer, int kv_head) const { return blocks((layer * kv_heads + kv_head) * 2); }
  T* values(int layer, int kv_head) const { return blocks((layer * kv_heads + kv_head) * 2 + 1); }
  size_t qkv_size() const { return size_t(heads + 2 * kv_heads) * head_size; }

  void store_position(const Step& step, int kv_head, size_t row, const float* key, const float* value) {
    const Batch::Span& span = step.batch.spans[step.batch.span_of_row[row]];
    int position = step.batch.positions[row];
    if (position < span.stored) return;
    size_t block = span.pages[position / PAGE] * block_size();
    T *key_block = keys(step.layer, kv_head) + block, *value_block = values(step.layer, kv_head) + block;
    const int slot = position % PAGE, size = head_size;
    prefetch_all<true>(key_block, size * PAGE);    // a key has a word in each line
    T* rounded = scratch<T, Attention>(2 * size);  // first, since that can be done a vector at a time
    for (int d = 0; d < size; d++) rounded[d] = narrow<T>(key[d]);
    for (int d = 0; d < size; d++) rounded[size + d] = narrow<T>(value[d]);
    for (int d = 0; d < size; d++) value_block[block_index<T>(slot, d, width_)] = rounded[size + d];
    for (int d = 0; d < size; d += PER_WORD<T>) std::memcpy(key_block + block_index<T>(d, slot, PAGE), rounded + d, 4);
  }

  ThreadPool& pool_;
  const int width_;  // head_size, padded to whole vectors
  std::shared_ptr<char> storage_;
  uint64_t planned_ = 0;  // the number of the batch that the plan is for. All layers have the same
  AttentionPlan plan_;
};

}  // namespace ISA
