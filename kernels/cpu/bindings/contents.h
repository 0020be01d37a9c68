// Reading and writing the pages or slots of any pool, for Python.
#pragma once

#include "arguments.h"

namespace ISA {

// In bytes, once it is sure that the pool has these places.
template <class T, class Pool>
size_t plain_bytes(const Pool& pool, const std::vector<int>& places) {
  for (int place : places) require(within(place, pool.places()), "a page or a slot is outside the pool");
  return pool.plain_size() * sizeof(T);
}

template <class T, class Pool>
Results<uint8_t, 2> read_contents(Pool& self, const std::vector<int>& places) {
  auto contents = new_array<uint8_t>(places.size(), plain_bytes<T>(self, places));
  auto plain = reinterpret_cast<T*>(contents.data());
  for (size_t i = 0; i < places.size(); i++) self.transfer(places[i], plain + i * self.plain_size());
  return contents;
}

template <class T, class Pool>
void write_contents(Pool& self, const std::vector<int>& places, Array<const uint8_t, 2> contents) {
  require(has_shape(contents, places.size(), plain_bytes<T>(self, places)), "the contents do not match");
  require(reinterpret_cast<uintptr_t>(contents.data()) % alignof(T) == 0, "the contents are not aligned");
  auto plain = reinterpret_cast<const T*>(contents.data());
  for (size_t i = 0; i < places.size(); i++) self.transfer(places[i], plain + i * self.plain_size());
}

}  // namespace ISA
