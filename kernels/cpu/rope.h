// Rotary position embedding, with the first half of what turns paired to the second (docs/arithmetic.md, 5).
#pragma once

#include <vector>

#include "elementary.h"

namespace ISA {

// Fills one position's row: the cosines, then the sines. The angle is a float32 product, as it was in training.
inline void fill_rotation(int position, const std::vector<float>& frequencies, float scale, float* row) {
  for (size_t i = 0; i < frequencies.size(); i++) {
    auto [cosine, sine] = cosine_and_sine(float(position) * frequencies[i]);
    row[i] = float(cosine) * scale;
    row[frequencies.size() + i] = float(sine) * scale;
  }
}

inline void rotate(float* __restrict head, const float* __restrict rotation, int size) {
  int half = size / 2;
  for (int i = 0; i < half; i++) {
    float a = head[i], b = head[half + i], cosine = rotation[i], sine = rotation[half + i];
    head[i] = a * cosine - b * sine;
    head[half + i] = b * cosine + a * sine;
  }
}

}  // namespace ISA
