// bfloat16 weights in about 12 bits each, without loss, for the steps that wait for memory.
//
// A weight's high byte is its sign and seven bits of its exponent. In one column, nearly all of those lie within eight
// values of the largest, so the high byte is stored as its distance from a base. A *group* of four vectors then takes
// three: two of low bytes, and one with four bits of each distance. The other four bits are nearly always zero. Where
// they are not, the group has an *extra* vector for them, so any weights fit.
#pragma once

#include <vector>

#include "simd.h"

namespace ISA {

using Bytes = uint8_t __attribute__((vector_size(4 * LANES)));

// The bytes of a and b by turns, from the lower or the upper half of every 16. That is one instruction.
template <int HALF>
ALWAYS_INLINE Bytes interleave(Bytes a, Bytes b) {
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return __builtin_shufflevector(a, b, (I % 2 * sizeof(Bytes) + I / 16 * 16 + HALF * 8 + I % 16 / 2)...);
  }(std::make_index_sequence<sizeof(Bytes)>());
}

// A view of some groups. Memory that is all zeros holds zeros.
//
// It lies in the order in which it is needed: the bases, a pointer to the extras if they did not fit here, each group's
// place among the extras, room for extras, and the groups.
class Compressed {
 public:
  static constexpr int GROUP = 4;  // vectors
  static constexpr size_t MOST_GROUPS = std::numeric_limits<uint16_t>::max();
  using Overflow = std::vector<Bytes>;

  static size_t bytes(size_t groups) { return round_up(groups_at(groups) + 3 * groups * sizeof(Bytes), 64); }

  Compressed() = default;
  Compressed(char* start, size_t groups)
      : count_(groups),
        bases_(reinterpret_cast<Bytes*>(start)),
        overflow_(reinterpret_cast<Bytes**>(bases_ + 2)),
        extra_of_(reinterpret_cast<uint16_t*>(overflow_ + 1)),
        groups_(reinterpret_cast<Bytes*>(start + groups_at(groups))),
        extras_(*overflow_ ? *overflow_ : groups_ - room(groups)) {}

  ALWAYS_INLINE void read(size_t group, Words (&vectors)[GROUP]) const {
    const Bytes* own = groups_ + 3 * group;
    auto [first, second] = exchange((Words)own[2], (Words)extras_[extra_of_[group]]);
    Bytes highs[] = {(Bytes)first + bases_[0], (Bytes)rotate_left<4>(second) + bases_[1]};
#pragma GCC unroll 2
    for (int pair = 0; pair < 2; pair++) {
      vectors[2 * pair] = (Words)interleave<0>(own[pair], highs[pair]);
      vectors[2 * pair + 1] = (Words)interleave<1>(own[pair], highs[pair]);
    }
  }

  // Replaces all groups, and is the last use of this view. get(group, i) gives a vector. `overflow` must be kept.
  template <class Get>
  void write(Get get, Overflow& overflow) {
    auto bytes_of = [&](size_t group, int pair) { return split(get(group, 2 * pair), get(group, 2 * pair + 1)); };
    for (int pair = 0; pair < 2; pair++) {
      Bytes top{};
      for (size_t group = 0; group < count_; group++) {
        auto [lows, highs] = bytes_of(group, pair);
        groups_[3 * group + pair] = lows;
        top = (highs & 0x7f) > top ? highs & 0x7f : top;
      }
      bases_[pair] = top > 7 ? top - 7 : Bytes{};
    }

    Overflow extras(1);  // the first is for all groups that need none
    for (size_t group = 0; group < count_; group++) {
      auto distances = [&](int pair) { return (Words)(bytes_of(group, pair).second - bases_[pair]); };
      auto [usual, extra] = exchange(distances(0), rotate_left<28>(distances(1)));
      groups_[3 * group + 2] = (Bytes)usual;
      extra_of_[group] = any(extra != 0) ? extras.size() : 0;
      if (extra_of_[group]) extras.push_back((Bytes)extra);
    }
    bool fit = extras.size() <= room(count_);
    if (fit) std::ranges::copy(extras, groups_ - room(count_));
    overflow = fit ? Overflow() : Overflow(extras);  // a copy has no spare capacity
    *overflow_ = fit ? nullptr : overflow.data();
  }

 private:
  static size_t room(size_t groups) { return 2 + groups / 32; }  // SmolLM2 and Granite have an extra for one in 75
  static size_t groups_at(size_t groups) {
    return round_up((2 + room(groups)) * sizeof(Bytes) + sizeof(Bytes*) + groups * sizeof(uint16_t), 64);
  }

  template <int BITS>
  static ALWAYS_INLINE Words rotate_left(Words x) {
    return x << BITS | x >> (32 - BITS);
  }

  // Each keeps every byte's sign and three lowest bits, and takes the remaining four from the other. Rotating a word by
  // four bits turns the one set into the other.
  static ALWAYS_INLINE std::pair<Words, Words> exchange(Words a, Words b) {
    Words kept = Words{} + 0x87878787;
    return {select_bits(kept, a, b), select_bits(kept, b, a)};
  }

  // The low bytes and the high ones. Interleaving five times changes nothing, so four times undoes once.
  static ALWAYS_INLINE std::pair<Bytes, Bytes> split(Words first, Words second) {
    std::pair<Bytes, Bytes> pair{(Bytes)first, (Bytes)second};
    for (int round = 0; round < 4; round++)
      pair = {interleave<0>(pair.first, pair.second), interleave<1>(pair.first, pair.second)};
    return pair;
  }

  size_t count_;
  Bytes* bases_;  // for a group's first two vectors, and for its last two
  Bytes** overflow_;
  uint16_t* extra_of_;
  Bytes *groups_, *extras_;
};

}  // namespace ISA
