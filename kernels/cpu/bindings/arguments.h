// What all the bindings share: arrays, and the checks of their shapes.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "../matrices.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ISA {

template <class T, int DIMENSIONS>
using Array = nb::ndarray<T, nb::ndim<DIMENSIONS>, nb::c_contig, nb::device::cpu>;
using Rows = Array<const float, 2>;
template <class T, int DIMENSIONS>
using Results = nb::ndarray<nb::numpy, T, nb::ndim<DIMENSIONS>>;
using Result = Results<float, 2>;

// Arguments are converted before this takes effect, so backend.py itself guards the functions that take floats.
constexpr nb::call_guard<DefaultFloatMode> IN_DEFAULT_MODE;

// What the kernels of one model share.
struct Context {
  Context(int threads, bool compressed) : pool(threads), weights{compressed} {}
  ThreadPool pool;
  WeightArena weights;
};

void require(bool holds, const char* message) {
  if (!holds) throw nb::value_error(message);
}

bool within(int64_t index, int64_t size) { return index >= 0 && index < size; }

bool fits(int64_t first, size_t count, size_t size) { return first >= 0 && first + count <= size; }
constexpr const char* DOES_NOT_FIT = "the values do not fit the layer";

template <class Matrix>
bool has_shape(const Matrix& x, size_t rows, size_t columns) {
  return x.shape(0) == rows && x.shape(1) == columns;
}

template <class T, class... Sizes>
Results<T, sizeof...(Sizes)> new_array(Sizes... shape) {
  void* data = ::operator new((sizeof(T) * ... * shape), std::align_val_t{64});
  nb::capsule owner(data, [](void* p) noexcept { ::operator delete(p, std::align_val_t{64}); });
  return {data, {shape...}, owner};
}

Result new_rows(size_t rows, size_t columns) { return new_array<float>(rows, columns); }

template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

template <size_t SIZE>
struct Name {
  constexpr Name(const char (&name)[SIZE]) { std::copy_n(name, SIZE, letters); }
  char letters[SIZE];
};

// A field's name as a Python string that is made only once. Making it takes longer than reading the field.
template <Name NAME>
nb::handle operator""_name() {
  static nb::handle interned = PyUnicode_InternFromString(NAME.letters);
  return interned;
}

template <class T>
T field(nb::handle object, nb::handle name) {
  return nb::cast<T>(object.attr(name));
}

}  // namespace ISA
