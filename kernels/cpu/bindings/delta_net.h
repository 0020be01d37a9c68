// The gated delta-net, for Python.
#pragma once

#include "../delta_net.h"
#include "arguments.h"
#include "contents.h"

namespace ISA {

void bind_delta_net(nb::module_ m) {
  using Vector = Array<const float, 1>;
  nb::class_<DeltaNet>(m, "DeltaNet")
      .def(
          "__init__",
          [](DeltaNet* self, Context& context, int layers, int key_heads, int value_heads, int key_size, int value_size,
             int taps, int slots) {
            require(std::min({layers, key_heads, value_heads, key_size, value_size, taps, slots}) > 0,
                    "sizes must be positive");
            require(value_heads % key_heads == 0, "heads must form whole groups");
            new (self) DeltaNet(context.pool, layers, {key_heads, value_heads, key_size, value_size, taps}, slots);
          },
          nb::keep_alive<1, 2>())
      .def(
          "__call__",
          [](DeltaNet& self, int layer, Rows x, const Batch& batch, Vector convolution, Vector log_rates,
             Vector step_biases) {
            size_t heads = self.value_heads;
            require(within(layer, self.layers), "no such layer");
            require(batch.highest_slot < self.slots, "a slot is outside the pool");
            require(has_shape(x, batch.tokens.size(), self.columns), "x does not match");
            require(convolution.size() == size_t(self.taps) * self.channels, "the convolution does not match");
            require(log_rates.size() == heads && step_biases.size() == heads, "the weights do not match the heads");
            Result y = new_rows(x.shape(0), heads * self.value_size);
            self.apply(layer, batch, x.data(), {convolution.data(), log_rates.data(), step_biases.data()}, y.data());
            return y;
          },
          IN_DEFAULT_MODE)
      .def("read", read_contents<float, DeltaNet>)
      .def("write", write_contents<float, DeltaNet>);
}

}  // namespace ISA
