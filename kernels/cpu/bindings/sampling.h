// Scores and draws, for Python.
#pragma once

#include "../sampling.h"
#include "arguments.h"

namespace ISA {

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

Results<float, 1> logprobs(Context& context, Rows logits, Array<const int, 1> tokens, float temperature) {
  int vocabulary = logits.shape(1);
  require(tokens.size() == logits.shape(0), "the tokens do not match the logits");
  for (size_t i = 0; i < tokens.size(); i++)
    require(within(tokens(i), vocabulary), "a token is outside the vocabulary");
  require(temperature > 0, "the temperature is out of range");
  auto y = new_array<float>(tokens.size());
  context.pool.run(tokens.size(), [&](size_t row) {
    auto result = score(logits.data() + row * vocabulary, vocabulary, {int(row), tokens(row), {}, temperature});
    y.data()[row] = result ? *result->logprob : std::numeric_limits<float>::quiet_NaN();
  });
  return y;
}

void bind_sampling(nb::module_ m) {
  m.def("score", pick_all<read_score, score>, IN_DEFAULT_MODE);
  m.def("sample", pick_all<read_draw, sample>, IN_DEFAULT_MODE);
  m.def("logprobs", logprobs);
}

}  // namespace ISA
