// Scores and draws, for Python.
#pragma once

#include "../sampling.h"
#include "arguments.h"

namespace ISA {

Report checked_report(int alternatives, std::vector<int> listed, bool entropy, int vocabulary) {
  require(alternatives >= 0, "alternatives is out of range");
  for (int token : listed) require(within(token, vocabulary), "a token is outside the vocabulary");
  return {alternatives, std::move(listed), entropy};
}

// None of these three copies its arrays, so their owner must outlive the result.
std::span<const int32_t> read_tokens(nb::handle ids, int vocabulary) {
  if (ids.is_none()) return {};
  auto tokens = nb::cast<Array<const int32_t, 1>>(ids, false);
  for (size_t i = 0; i < tokens.size(); i++)
    require(within(tokens(i), vocabulary), "a token is outside the vocabulary");
  return {tokens.data(), tokens.size()};
}

PerToken read_per_token(nb::handle pair, int vocabulary) {
  if (pair.is_none()) return {};
  auto tokens = read_tokens(pair[0], vocabulary);
  auto values = nb::cast<Array<const float, 1>>(pair[1], false);
  require(tokens.size() == values.size(), "the values do not match their tokens");
  return {tokens, values.data()};
}

const uint8_t* read_mask(nb::handle bits, size_t vocabulary) {
  if (bits.is_none()) return nullptr;
  auto array = nb::cast<Array<const uint8_t, 1>>(bits, false);
  require(array.size() == (vocabulary + 7) / 8, "the mask does not match the vocabulary");
  return array.data();
}

// The part of a draw that its GenerationParams decide.
Draw read_params(nb::handle params, int vocabulary) {
  auto mode = field<std::string>(params, "logprobs_mode"_name);
  Draw draw{};
  draw.temperature = field<float>(params, "temperature"_name);
  draw.top_p = field<float>(params, "top_p"_name);
  draw.min_p = field<float>(params, "min_p"_name);
  draw.top_k = field<int>(params, "top_k"_name);
  draw.repetition_penalty = field<float>(params, "repetition_penalty"_name);
  draw.frequency_penalty = field<float>(params, "frequency_penalty"_name);
  draw.presence_penalty = field<float>(params, "presence_penalty"_name);
  draw.mode = mode == "raw" ? LogprobsMode::raw : mode == "tempered" ? LogprobsMode::tempered : LogprobsMode::processed;
  draw.support = field<bool>(params, "return_sampling_mask"_name);
  draw.support_logprobs = field<bool>(params, "return_support_logprobs"_name);
  auto alternatives = field<std::optional<int>>(params, "logprobs"_name);
  if (bool entropy = field<bool>(params, "return_entropy"_name); alternatives || entropy)
    draw.report = checked_report(alternatives.value_or(0), field<std::vector<int>>(params, "listed_tokens"_name),
                                 entropy, vocabulary);
  require(draw.temperature >= 0, "the temperature is out of range");
  return draw;
}

// Reads a step's draws. Neighbours mostly share their params, which are frozen, so those are read once.
class DrawReader {
 public:
  Draw operator()(nb::handle item, int vocabulary) {
    if (nb::object params = item.attr("params"_name); !params.is(params_))
      shared_ = read_params(params, vocabulary), params_ = params;
    Draw draw = shared_;
    draw.row = field<int>(item, "row"_name);
    draw.seed = field<uint64_t>(item, "seed"_name);
    draw.context_hash = field<uint64_t>(item, "context_hash"_name);
    draw.bias = read_per_token(item.attr("bias"_name), vocabulary);
    draw.history = read_per_token(item.attr("history"_name), vocabulary);
    draw.allowed = read_mask(item.attr("allowed"_name), vocabulary);
    return draw;
  }

 private:
  nb::object params_;
  Draw shared_{};
};

struct ScoreReader {
  Score operator()(nb::handle item, int vocabulary) const {
    Report report = checked_report(field<int>(item, "alternatives"_name), field<std::vector<int>>(item, "listed"_name),
                                   field<bool>(item, "entropy"_name), vocabulary);
    Score query{field<int>(item, "row"_name), field<int>(item, "token"_name), std::move(report),
                field<float>(item, "temperature"_name), read_tokens(item.attr("support"_name), vocabulary)};
    require(within(query.token, vocabulary), "a token is outside the vocabulary");
    require(query.temperature > 0, "the temperature is out of range");
    return query;
  }
};

nb::tuple to_python(const std::vector<Candidate>& candidates) {
  auto pairs = nb::steal<nb::tuple>(PyTuple_New(candidates.size()));
  if (!pairs.is_valid()) throw nb::python_error();
  for (size_t i = 0; i < candidates.size(); i++) {
    auto [token, logprob] = candidates[i];
    PyTuple_SetItem(pairs.ptr(), i, nb::make_tuple(token, logprob).release().ptr());
  }
  return pairs;
}

template <class Item>
nb::bytes packed(const std::vector<Item>& items) {
  return nb::bytes(items.data(), items.size() * sizeof(Item));
}

static_assert(sizeof(Candidate) == 8 && offsetof(Candidate, value) == 4, "Python reads it as a PAIR");

// `make_result` and `make_support` are Python's classes of those names.
nb::object to_python(const std::optional<TokenResult>& result, nb::handle make_result, nb::handle make_support) {
  if (!result) return nb::none();
  const auto& kept = result->support;
  nb::object support = kept ? make_support(packed(kept->tokens), kept->logprob, packed(kept->logprobs)) : nb::none();
  return make_result(result->token, result->logprob, result->rank, packed(result->alternatives),
                     to_python(result->listed), result->entropy, support);
}

// Runs `kernel` on the row of logits that each query names.
template <class Reader, auto kernel>
nb::list pick_all(Context& context, Rows logits, nb::list items, nb::handle make_result, nb::handle make_support) {
  int vocabulary = logits.shape(1);
  Reader read;
  std::vector<decltype(read(items, 0))> queries;
  queries.reserve(items.size());
  for (nb::handle item : items) {
    queries.push_back(read(item, vocabulary));
    require(within(queries.back().row, logits.shape(0)), "a row is outside the logits");
  }
  std::vector<std::optional<TokenResult>> results(queries.size());
  context.pool.run(queries.size(), [&](int i) {
    results[i] = kernel(logits.data() + size_t(queries[i].row) * vocabulary, vocabulary, queries[i]);
  });
  nb::list list;
  for (const auto& result : results) list.append(to_python(result, make_result, make_support));
  return list;
}

Results<float, 1> logprobs(Context& context, Rows logits, Array<const int, 1> tokens, float temperature) {
  int vocabulary = logits.shape(1);
  require(tokens.size() == logits.shape(0), "the tokens do not match the logits");
  for (size_t i = 0; i < tokens.size(); i++)
    require(within(tokens(i), vocabulary), "a token is outside the vocabulary");
  require(temperature > 0, "the temperature is out of range");
  auto y = new_array<float>(tokens.size());
  context.pool.run(tokens.size(), [&](size_t row) {
    auto result = score(logits.data() + row * vocabulary, vocabulary, {int(row), tokens(row), {}, temperature, {}});
    y.data()[row] = result ? *result->logprob : std::numeric_limits<float>::quiet_NaN();
  });
  return y;
}

void bind_sampling(nb::module_ m) {
  m.def("score", pick_all<ScoreReader, score>, IN_DEFAULT_MODE);
  m.def("sample", pick_all<DrawReader, sample>, IN_DEFAULT_MODE);
  m.def("logprobs", logprobs);
}

}  // namespace ISA
