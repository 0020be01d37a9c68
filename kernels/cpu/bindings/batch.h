// Batches, for Python.
#pragma once

#include <nanobind/stl/pair.h>

#include <memory>
#include <string_view>

#include "../batch.h"
#include "arguments.h"

namespace ISA {

// An array of words is copied in one piece.
std::vector<int> read_table(nb::handle table) {
  Py_buffer view;
  if (PyObject_CheckBuffer(table.ptr())) {
    if (PyObject_GetBuffer(table.ptr(), &view, PyBUF_FORMAT | PyBUF_STRIDES) < 0) throw nb::python_error();
    std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&view, PyBuffer_Release);
    auto words = static_cast<const int*>(view.buf);
    if (view.ndim == 1 && view.format == std::string_view("i") && PyBuffer_IsContiguous(&view, 'C'))
      return {words, words + view.shape[0]};
  }
  return nb::cast<std::vector<int>>(table);
}

void read_pages(nb::handle item, nb::handle table, Batch::Span& span, Batch& batch) {
  span.pages = read_table(nb::getattr(item, table));
  require(span.start >= 0 && size_t(span.start) + span.rows <= span.pages.size() * PAGE,
          "a span lies outside its pages");
  for (int page : span.pages) {
    require(page >= 0, "a page is outside the pool");
    batch.highest_page = std::max(batch.highest_page, page);
  }
}

void read_states(nb::handle item, Batch::Span& span, Batch& batch) {
  auto use = [&](int slot) {
    require(slot >= 0, "a slot is outside the pool");
    batch.highest_slot = std::max(batch.highest_slot, slot);
    return slot;
  };
  auto state = field<std::optional<int>>(item, "state"_name);
  require(span.start >= 0, "a span starts before position 0");
  require(state || span.start == 0, "a span that goes on from a position needs its state");
  span.state = state ? use(*state) : -1;
  span.saves = field<std::vector<std::pair<int, int>>>(item, "saves"_name);
  int64_t last = span.start;
  for (auto [position, slot] : span.saves) {
    require(position > last && position <= int64_t(span.start) + span.rows, "the saves must rise within their span");
    use(slot);
    last = position;
  }
}

void check_saves(const Batch& batch) {
  std::vector<bool> in_use(batch.highest_slot + 1);
  for (const auto& span : batch.spans)
    if (span.state >= 0) in_use[span.state] = true;
  for (const auto& span : batch.spans)
    for (auto [position, slot] : span.saves) {
      require(!in_use[slot], "a span cannot save over the state that it reads, or over another's");
      in_use[slot] = true;
    }
}

// `table` names the field that has a span's pages. Without one, the batch has the spans' states instead.
Batch read_batch(nb::list spans, std::optional<nb::str> table) {
  Batch batch;
  batch.spans.reserve(spans.size());
  for (nb::handle item : spans) {
    auto tokens = field<std::vector<int>>(item, "tokens"_name);
    Batch::Span span{int(batch.tokens.size()), int(tokens.size()), field<int>(item, "start"_name),
                     field<int>(item, "stored"_name)};
    table ? read_pages(item, *table, span, batch) : read_states(item, span, batch);
    for (int i = 0; i < span.rows; i++) {
      batch.tokens.push_back(tokens[i]);
      batch.positions.push_back(span.start + i);
      batch.span_of_row.push_back(batch.spans.size());
    }
    batch.spans.push_back(std::move(span));
  }
  check_saves(batch);
  return batch;
}

void bind_batch(nb::module_ m) {
  auto view = [](const std::vector<int>& v) { return nb::ndarray<nb::numpy, const int>(v.data(), {v.size()}); };
  nb::class_<Batch>(m, "Batch")
      .def(
          "__init__",
          [](Batch* self, nb::list spans, std::optional<nb::str> table) { new (self) Batch(read_batch(spans, table)); },
          "spans"_a, "table"_a.none())
      .def_prop_ro("tokens", [view](const Batch& self) { return view(self.tokens); })
      .def_prop_ro("positions", [view](const Batch& self) { return view(self.positions); });
}

}  // namespace ISA
