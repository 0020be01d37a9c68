// The kernels as a Python module. Every shape and index is checked here, so the kernels themselves check nothing.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "attention.h"
#include "linear.h"
#include "norm.h"
#include "roofline.h"
#include "sampling.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ISA {

template <class T, int DIMENSIONS>
using Array = nb::ndarray<T, nb::ndim<DIMENSIONS>, nb::c_contig, nb::device::cpu>;
using Rows = Array<const float, 2>;
using Result = nb::ndarray<nb::numpy, float, nb::ndim<2>>;

// Arguments are converted before this takes effect, so backend.py itself guards the functions that take floats.
constexpr nb::call_guard<DefaultFloatMode> IN_DEFAULT_MODE;

// What the kernels of one model share.
struct Context {
  explicit Context(int threads) : pool(threads) {}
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

Result new_rows(size_t rows, size_t columns) {
  void* data = ::operator new(rows * columns * sizeof(float), std::align_val_t{64});
  nb::capsule owner(data, [](void* p) noexcept { ::operator delete(p, std::align_val_t{64}); });
  return Result(data, {rows, columns}, owner);
}

template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

Batch read_batch(nb::list spans) {
  Batch batch;
  for (nb::handle item : spans) {
    auto tokens = field<std::vector<int>>(item, "tokens");
    Batch::Span span{int(batch.tokens.size()), int(tokens.size()), field<int>(item, "start"),
                     field<int>(item, "stored"), field<std::vector<int>>(item, "pages")};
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

Report checked_report(int alternatives, std::vector<int> listed, int vocabulary) {
  require(alternatives >= 0, "alternatives is out of range");
  for (int token : listed) require(within(token, vocabulary), "a token is outside the vocabulary");
  return {alternatives, std::move(listed)};
}

Score read_score(nb::handle item, int vocabulary) {
  Score query{field<int>(item, "row"), field<int>(item, "token"),
              checked_report(field<int>(item, "alternatives"), field<std::vector<int>>(item, "listed"), vocabulary),
              field<float>(item, "temperature")};
  require(within(query.token, vocabulary), "a token is outside the vocabulary");
  require(query.temperature > 0, "the temperature is out of range");
  return query;
}

// Neither of these two copies its arrays, so their owner must outlive the result.
PerToken read_per_token(nb::handle pair, int vocabulary) {
  if (pair.is_none()) return {};
  auto tokens = nb::cast<Array<const int32_t, 1>>(pair[0], false);
  auto values = nb::cast<Array<const float, 1>>(pair[1], false);
  require(tokens.size() == values.size(), "the values do not match their tokens");
  for (size_t i = 0; i < tokens.size(); i++)
    require(within(tokens(i), vocabulary), "a token is outside the vocabulary");
  return {{tokens.data(), tokens.size()}, values.data()};
}

const uint8_t* read_mask(nb::handle bits, size_t vocabulary) {
  if (bits.is_none()) return nullptr;
  auto array = nb::cast<Array<const uint8_t, 1>>(bits, false);
  require(array.size() == (vocabulary + 7) / 8, "the mask does not match the vocabulary");
  return array.data();
}

Draw read_draw(nb::handle item, int vocabulary) {
  nb::object params = item.attr("params");
  auto mode = field<std::string>(params, "logprobs_mode");
  Draw draw{
      .row = field<int>(item, "row"),
      .seed = field<uint64_t>(item, "seed"),
      .context_hash = field<uint64_t>(item, "context_hash"),
      .temperature = field<float>(params, "temperature"),
      .top_p = field<float>(params, "top_p"),
      .min_p = field<float>(params, "min_p"),
      .top_k = field<int>(params, "top_k"),
      .repetition_penalty = field<float>(params, "repetition_penalty"),
      .frequency_penalty = field<float>(params, "frequency_penalty"),
      .presence_penalty = field<float>(params, "presence_penalty"),
      .bias = read_per_token(item.attr("bias"), vocabulary),
      .history = read_per_token(item.attr("history"), vocabulary),
      .allowed = read_mask(item.attr("allowed"), vocabulary),
      .mode = mode == "raw"        ? LogprobsMode::raw
              : mode == "tempered" ? LogprobsMode::tempered
                                   : LogprobsMode::processed,
      .report = std::nullopt,
  };
  if (auto alternatives = field<std::optional<int>>(params, "logprobs"))
    draw.report = checked_report(*alternatives, field<std::vector<int>>(params, "listed_tokens"), vocabulary);
  require(draw.temperature >= 0, "the temperature is out of range");
  return draw;
}

nb::tuple to_python(const std::vector<Candidate>& candidates) {
  nb::list pairs;
  for (auto [token, logprob] : candidates) pairs.append(nb::make_tuple(token, logprob));
  return nb::tuple(pairs);
}

nb::object to_python(const std::optional<TokenResult>& result) {
  if (!result) return nb::none();
  return nb::make_tuple(result->token, result->logprob, result->rank, to_python(result->alternatives),
                        to_python(result->listed));
}

// Runs `kernel` on the row of logits that each query names.
template <auto read, auto kernel>
nb::list pick_all(Context& context, Rows logits, nb::list items) {
  int vocabulary = logits.shape(1);
  std::vector<decltype(read(items, 0))> queries;
  for (nb::handle item : items) {
    queries.push_back(read(item, vocabulary));
    require(within(queries.back().row, logits.shape(0)), "a row is outside the logits");
  }
  std::vector<std::optional<TokenResult>> results(queries.size());
  context.pool.run(queries.size(), [&](int i) {
    results[i] = kernel(logits.data() + size_t(queries[i].row) * vocabulary, vocabulary, queries[i]);
  });
  nb::list list;
  for (const auto& result : results) list.append(to_python(result));
  return list;
}

template <class T>
void bind_linear(nb::module_ m) {
  nb::class_<Linear<T>>(m, "Linear")
      .def(
          "__init__",
          [](Linear<T>* self, Context& context, Array<const T, 2> weight, std::optional<Array<const float, 1>> bias,
             Activation activation) {
            require(weight.size() > 0, "the weight is empty");
            require(!bias || bias->size() == weight.shape(0), "the bias needs one value per row of the weight");
            require(activation != Activation::gated_silu || weight.shape(0) % 2 == 0, "a gated weight has two halves");
            new (self) Linear<T>(context.pool, context.weights, weight.data(), bias ? bias->data() : nullptr,
                                 weight.shape(0), weight.shape(1), activation);
          },
          "context"_a, "weight"_a.noconvert(), "bias"_a.none(), "activation"_a, nb::keep_alive<1, 2>())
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
      .def(
          "write_weight",
          [](Linear<T>& self, int first, Array<const T, 2> weight) {
            require(weight.shape(1) == size_t(self.inputs()) && fits(first, weight.shape(0), self.rows()),
                    DOES_NOT_FIT);
            self.write_weight(first, weight.data(), weight.shape(0));
          },
          "first"_a, "weight"_a.noconvert())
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
             std::optional<Rows> rotations, std::optional<int> window) {
            size_t rows = batch.tokens.size();
            require(within(layer, self.layers), "no such layer");
            require(batch.highest_page < self.pages, "a page is outside the pool");
            require(has_shape(qkv, rows, (self.heads + 2 * self.kv_heads) * self.head_size), "qkv does not match");
            require(!rotations || has_shape(*rotations, rows, self.head_size), "the rotations do not match");
            require(window.value_or(1) > 0, "the window must be positive");
            Result y = new_rows(rows, self.heads * self.head_size);
            self.apply(layer, batch, qkv.data(), rotations ? rotations->data() : nullptr, scale,
                       window.value_or(std::numeric_limits<int>::max()), y.data());
            return y;
          },
          "layer"_a, "qkv"_a, "batch"_a, "scale"_a, "rotations"_a = nb::none(), "window"_a = nb::none(),
          IN_DEFAULT_MODE)
      .def("copy_page", [](Attention<T>& self, int from, int to) {
        require(within(from, self.pages) && within(to, self.pages), "a page is outside the pool");
        self.copy_page(from, to);
      });
}

template <std::vector<float> Norm::* FIELD>
void write_norm(Norm& norm, int first_part, Array<const float, 1> values) {
  int64_t first = int64_t(first_part) * norm.size;
  require(fits(first, values.size(), norm.weight.size()), DOES_NOT_FIT);
  std::copy_n(values.data(), values.size(), (norm.*FIELD).begin() + first);
}

void bind_norm(nb::module_ m) {
  nb::class_<Norm>(m, "Norm")
      .def(
          "__init__",
          [](Norm* self, Context& context, std::vector<float> weight, std::vector<float> bias, float epsilon,
             bool centred, int size) {
            require(weight.size() == bias.size(), "the bias does not match the weight");
            require(size > 0 && weight.size() % size == 0, "the weight must have whole parts");
            new (self) Norm{context.pool, std::move(weight), std::move(bias), epsilon, centred, size};
          },
          nb::keep_alive<1, 2>())
      .def("write_weight", write_norm<&Norm::weight>)
      .def("write_bias", write_norm<&Norm::bias>)
      .def(
          "__call__",
          [](const Norm& self, Rows x) {
            require(x.shape(1) >= self.weight.size(), "x does not match the weight");
            Result y = new_rows(x.shape(0), x.shape(1));
            self.apply(x.data(), x.shape(0), x.shape(1), y.data());
            return y;
          },
          IN_DEFAULT_MODE);
}

Result rotations(const std::vector<float>& frequencies, float scale, Array<const int, 1> positions) {
  size_t width = 2 * frequencies.size();
  Result y = new_rows(positions.size(), width);
  for (size_t i = 0; i < positions.size(); i++) fill_rotation(positions(i), frequencies, scale, y.data() + i * width);
  return y;
}

// The builds besides the portable one that this CPU can run, fastest first.
std::vector<std::string> cpu_features() {
  std::vector<std::string> features;
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  bool bf16 = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 5);
  bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx512) features.push_back("avx512");
  // On Intel's cores VDPBF16PS takes longer than the two FMAs that it stands for.
  if (avx512 && bf16) features.insert(__builtin_cpu_is("intel") ? features.end() : features.begin(), "avx512-bf16");
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) features.push_back("avx2");
#elif defined(__aarch64__)
#ifdef HWCAP2_BF16
  if (getauxval(AT_HWCAP2) & HWCAP2_BF16) features.push_back("neon-bf16");
#endif
  features.push_back("neon");
#endif
  return features;
}

void bind(nb::module_ m) {
  auto view = [](const std::vector<int>& v) { return nb::ndarray<nb::numpy, const int>(v.data(), {v.size()}); };
  m.def("cpu_features", cpu_features);
  m.def("call_in_default_mode", [](nb::callable function) { return function(); }, IN_DEFAULT_MODE);
  nb::class_<Context>(m, "Context").def("__init__", [](Context* self, int threads) {
    require(threads > 0, "threads must be positive");
    new (self) Context(threads);
  });
  nb::class_<Batch>(m, "Batch")
      .def("__init__", [](Batch* self, nb::list spans) { new (self) Batch(read_batch(spans)); })
      .def_prop_ro("tokens", [view](const Batch& self) { return view(self.tokens); })
      .def_prop_ro("positions", [view](const Batch& self) { return view(self.positions); });
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("gelu", Activation::gelu)
      .value("gated_silu", Activation::gated_silu);
  bind_linear<float>(m.def_submodule("float32"));
  bind_attention<float>(m.def_submodule("float32"));
  bind_linear<bfloat16>(m.def_submodule("bfloat16"));
  bind_attention<bfloat16>(m.def_submodule("bfloat16"));
  bind_norm(m);
  m.def("rotations", rotations);
  m.def("peak_arithmetic", [](Context& context, bool pairs) { return peak_arithmetic(context.pool, pairs); });
  m.def("peak_reading", [](Context& context, size_t bytes) { return peak_reading(context.pool, bytes); });
  m.def("score", pick_all<read_score, score>, IN_DEFAULT_MODE);
  m.def("sample", pick_all<read_draw, sample>, IN_DEFAULT_MODE);
}

}  // namespace ISA

#define DEFINE_MODULE(name) NB_MODULE(name, m)
DEFINE_MODULE(MODULE_NAME) { ISA::bind(m); }
