// Layers of packed matrices, for Python.
#pragma once

#include "../linear.h"
#include "arguments.h"

namespace ISA {

template <class Layer, class Source>
void write_weight(Layer& self, int first, Array<const Source, 2> weight) {
  require(weight.shape(1) == size_t(self.inputs()) && fits(first, weight.shape(0), self.rows()), DOES_NOT_FIT);
  self.write_weight(first, weight.data(), weight.shape(0));
}

template <class T>
void bind_linear(nb::module_ m) {
  nb::class_<Linear<T>>(m, "Linear")
      .def(
          "__init__",
          [](Linear<T>* self, Context& context, int rows, int inputs, Activation activation) {
            require(rows > 0 && inputs > 0, "the weight is empty");
            require(!is_gated(activation) || rows % 2 == 0, "a gated weight has two halves");
            new (self) Linear<T>(context.pool, context.weights, rows, inputs, activation);
          },
          nb::keep_alive<1, 2>())
      .def(
          "__call__",
          [](const Linear<T>& self, Rows x, std::optional<Rows> residual) {
            require(x.shape(1) == size_t(self.inputs()), "x does not match the weight");
            require(!residual || has_shape(*residual, x.shape(0), self.outputs()), "the residual does not match");
            Result y = new_rows(x.shape(0), self.outputs());
            self.apply(x.data(), x.shape(0), residual ? residual->data() : nullptr, y.data());
            return y;
          },
          "x"_a, "residual"_a = nb::none(), IN_DEFAULT_MODE)
      .def("write_weight", write_weight<Linear<T>, float>, "first"_a, "weight"_a.noconvert())
      .def("write_weight", write_weight<Linear<T>, bfloat16>, "first"_a, "weight"_a.noconvert())
      .def("write_bias",
           [](Linear<T>& self, int first, Array<const float, 1> bias) {
             require(fits(first, bias.size(), self.rows()), DOES_NOT_FIT);
             self.write_bias(first, bias.data(), bias.size());
           })
      .def("look_up", [](const Linear<T>& self, Array<const int, 1> ids) {
        for (size_t i = 0; i < ids.size(); i++) require(within(ids(i), self.outputs()), "an id is outside the table");
        Result y = new_rows(ids.size(), self.inputs());
        self.look_up(ids.data(), ids.size(), y.data());
        return y;
      });
}

}  // namespace ISA
