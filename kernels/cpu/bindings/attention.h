// Batches, RoPE and attention, for Python.
#pragma once

#include "../attention.h"
#include "arguments.h"

namespace ISA {

// `table` names the field that has a span's pages.
Batch read_batch(nb::list spans, const char* table) {
  Batch batch;
  for (nb::handle item : spans) {
    auto tokens = field<std::vector<int>>(item, "tokens");
    Batch::Span span{int(batch.tokens.size()), int(tokens.size()), field<int>(item, "start"),
                     field<int>(item, "stored"), field<std::vector<int>>(item, table)};
    require(span.start >= 0 && span.start + tokens.size() <= span.pages.size() * PAGE_SIZE_TOKENS,
            "a span lies outside its pages");
    for (int page : span.pages) {
      require(page >= 0, "a page is outside the pool");
      batch.highest_page = std::max(batch.highest_page, page);
    }
    for (int i = 0; i < span.rows; i++) {
      batch.tokens.push_back(tokens[i]);
      batch.positions.push_back(span.start + i);
      batch.span_of_row.push_back(batch.spans.size());
    }
    batch.spans.push_back(std::move(span));
  }
  return batch;
}

Result rotations(const std::vector<float>& frequencies, float scale, Array<const int, 1> positions) {
  size_t width = 2 * frequencies.size();
  Result y = new_rows(positions.size(), width);
  for (size_t i = 0; i < positions.size(); i++) fill_rotation(positions(i), frequencies, scale, y.data() + i * width);
  return y;
}

void bind_batch(nb::module_ m) {
  auto view = [](const std::vector<int>& v) { return nb::ndarray<nb::numpy, const int>(v.data(), {v.size()}); };
  nb::class_<Batch>(m, "Batch")
      .def("__init__",
           [](Batch* self, nb::list spans, const char* table) { new (self) Batch(read_batch(spans, table)); })
      .def_prop_ro("tokens", [view](const Batch& self) { return view(self.tokens); })
      .def_prop_ro("positions", [view](const Batch& self) { return view(self.positions); });
  m.def("rotations", rotations);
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
      .def("copy_page", [](Attention<T>& self, int from, int to) {
        require(within(from, self.pages) && within(to, self.pages), "a page is outside the pool");
        self.copy_page(from, to);
      });
}

}  // namespace ISA
