// RoPE and both kinds of attention, for Python.
#pragma once

#include "../attention.h"
#include "../latent_attention.h"
#include "arguments.h"
#include "contents.h"

namespace ISA {

Result rotations(const std::vector<float>& frequencies, float scale, Array<const int, 1> positions) {
  size_t width = 2 * frequencies.size();
  Result y = new_rows(positions.size(), width);
  for (size_t i = 0; i < positions.size(); i++) fill_rotation(positions(i), frequencies, scale, y.data() + i * width);
  return y;
}

template <class Pool>
void copy_page(Pool& self, int from, int to) {
  require(within(from, self.pages) && within(to, self.pages), "a page is outside the pool");
  self.copy_page(from, to);
}

template <class T>
void bind_attention(nb::module_ m) {
  nb::class_<Attention<T>>(m, "Attention")
      .def(
          "__init__",
          [](Attention<T>* self, Context& context, int layers, int heads, int kv_heads, int head_size, int pages) {
            require(std::min({layers, heads, kv_heads, head_size, pages}) > 0, "sizes must be positive");
            require(heads % kv_heads == 0 && head_size % 2 == 0, "heads must form whole groups and have an even size");
            new (self) Attention<T>(context.pool, layers, heads, kv_heads, head_size, pages);
          },
          nb::keep_alive<1, 2>())
      .def(
          "__call__",
          [](Attention<T>& self, int layer, Array<float, 2> qkv, const Batch& batch, double scale,
             std::optional<Rows> rotations, std::optional<int> window, std::optional<double> cap,
             std::optional<Array<const float, 1>> sinks) {
            size_t rows = batch.tokens.size();
            require(within(layer, self.layers), "no such layer");
            require(batch.highest_page < self.pages, "a page is outside the pool");
            require(has_shape(qkv, rows, (self.heads + 2 * self.kv_heads) * self.head_size), "qkv does not match");
            int rotated = rotations ? rotations->shape(1) : 0;
            require(!rotations || (rotations->shape(0) == rows && rotated <= self.head_size && rotated % 2 == 0),
                    "the rotations do not match");
            require(float(cap.value_or(1)) > 0, "the cap must be positive");
            require(!sinks || sinks->size() == size_t(self.heads), "the sinks do not match the heads");
            require(window.value_or(1) > 0, "the window must be positive");
            Result y = new_rows(rows, self.heads * self.head_size);
            Scoring scoring{float(scale), window.value_or(std::numeric_limits<int>::max()), float(cap.value_or(0)),
                            sinks ? sinks->data() : nullptr};
            self.apply(layer, batch, qkv.data(), rotations ? rotations->data() : nullptr, rotated, scoring, y.data());
            return y;
          },
          "layer"_a, "qkv"_a, "batch"_a, "scale"_a, "rotations"_a.none(), "window"_a.none(), "soft_cap"_a.none(),
          "sinks"_a.none(), IN_DEFAULT_MODE)
      .def("copy_page", copy_page<Attention<T>>)
      .def("read", read_contents<T, Attention<T>>)
      .def("write", write_contents<T, Attention<T>>);
}

template <class T>
void bind_latent_attention(nb::module_ m) {
  nb::class_<LatentAttention<T>>(m, "LatentAttention")
      .def(
          "__init__",
          [](LatentAttention<T>* self, Context& context, int layers, int heads, int rotary_size, int rank, int pages) {
            require(std::min({layers, heads, rotary_size, rank, pages}) > 0, "sizes must be positive");
            require(rotary_size % 2 == 0, "the part that turns must have an even size");
            new (self) LatentAttention<T>(context.pool, layers, heads, rotary_size, rank, pages);
          },
          nb::keep_alive<1, 2>())
      .def(
          "__call__",
          [](LatentAttention<T>& self, int layer, Rows rotary, Rows absorbed, Rows keys, const Batch& batch,
             double scale, Rows rotations) {
            size_t rows = batch.tokens.size();
            require(within(layer, self.layers), "no such layer");
            require(batch.highest_page < self.pages, "a page is outside the pool");
            require(has_shape(rotary, rows, self.heads * self.rotary_size) &&
                        has_shape(absorbed, rows, self.heads * self.rank),
                    "the queries do not match");
            require(has_shape(keys, rows, self.rotary_size + self.rank), "the keys do not match");
            require(has_shape(rotations, rows, self.rotary_size), "the rotations do not match");
            Result y = new_rows(rows, self.heads * self.rank);
            self.apply(layer, batch, {rotary.data(), absorbed.data(), keys.data(), rotations.data(), float(scale)},
                       y.data());
            return y;
          },
          IN_DEFAULT_MODE)
      .def("copy_page", copy_page<LatentAttention<T>>)
      .def("read", read_contents<T, LatentAttention<T>>)
      .def("write", write_contents<T, LatentAttention<T>>);
}

}  // namespace ISA
