// The rows of one step, and where their sequences keep their keys, values and recurrent states.
#pragma once

#include <atomic>
#include <cstdint>
#include <utility>
#include <vector>

namespace ISA {

constexpr int PAGE = 16;  // PAGE_SIZE in kernels/interface.py

struct Batch {
  // Consecutive tokens of one sequence.
  struct Span {
    int first_row, rows;
    int start;   // position of the first row
    int stored;  // positions below this are already in the pages, which others may share
    std::vector<int> pages = {};
    int state = -1;                               // the slot of the state before the first row, or -1 for zeros
    std::vector<std::pair<int, int>> saves = {};  // (position, slot), rising
  };
  static inline std::atomic<uint64_t> made = 0;
  uint64_t number = ++made;  // which no other has
  std::vector<Span> spans;
  std::vector<int> tokens, positions, span_of_row;
  int highest_page = -1, highest_slot = -1;
};

}  // namespace ISA
