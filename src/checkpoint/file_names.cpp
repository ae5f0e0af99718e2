#include "checkpoint/file_names.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/text.h"

namespace unquant {
namespace {

/// Moves a trailing ".fp16" or the like from `text` to `variant`.
void take_variant(std::string& text, std::string& variant) {
  const std::string_view last = last_component(text);
  if (!variant.empty() || last.size() == text.size()) return;
  if (!is_one_of(last, {"fp16", "bf16", "fp32", "ema", "non_ema"})) return;
  variant = last;
  text.resize(text.size() - variant.size() - 1);
}

/// Moves a trailing "-00001-of-00002" from the stem to the numbers.
void take_numbers(WeightsName& name) {
  const std::string_view stem = name.stem;
  const size_t of = stem.rfind("-of-");
  if (of == std::string_view::npos || of == 0) return;
  const size_t dash = stem.rfind('-', of - 1);
  if (dash == std::string_view::npos) return;
  const auto number = parse_count(stem.substr(dash + 1, of - dash - 1));
  const auto count = parse_count(stem.substr(of + 4));
  if (!number || !count || *count == 0) return;
  name.number = *number;
  name.count = *count;
  name.number_position = dash + 1;
  name.number_digits = of - dash - 1;
  name.stem.resize(dash);
}

std::string dotted(std::string_view variant) {
  return variant.empty() ? "" : fmt::format(".{}", variant);
}

}  // namespace

std::optional<WeightsName> parse_weights_name(std::string_view name) {
  WeightsName parsed;
  std::string rest(name);
  if (auto json = strip_suffix(name, ".json")) {
    take_variant(*json, parsed.variant);
    auto index = strip_suffix(*json, ".index");
    if (!index) return std::nullopt;
    take_variant(*index, parsed.variant);
    parsed.is_index = true;
    rest = *index;
  }
  const auto whole_stem = strip_suffix(rest, shard_extension);
  if (!whole_stem) return std::nullopt;

  parsed.stem = *whole_stem;
  take_variant(parsed.stem, parsed.variant);
  take_numbers(parsed);
  take_variant(parsed.stem, parsed.variant);
  if (!parsed.variant.empty() && !is_standard_stem(parsed.stem)) {
    parsed.stem += dotted(parsed.variant);
    parsed.variant.clear();
  }
  return parsed;
}

bool is_standard_stem(std::string_view stem) {
  return is_one_of(stem, {"model", "diffusion_pytorch_model", "consolidated", "adapter_model"});
}

std::string shard_name(std::string_view stem, std::string_view variant, u64 number, u64 count) {
  const std::string numbers = count == 1 ? "" : fmt::format("-{:05}-of-{:05}", number, count);
  return fmt::format("{}{}{}{}", stem, dotted(variant), numbers, shard_extension);
}

std::string index_name(std::string_view stem, std::string_view variant) {
  return fmt::format("{}{}.index{}.json", stem, shard_extension, dotted(variant));
}

bool is_foreign_weights(std::string_view name) {
  return ends_with_any(name, {".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".onnx_data", ".h5",
                              ".msgpack", ".ot", ".tflite"});
}

bool is_small_asset(std::string_view name, u64 bytes) {
  // Old copies of the weights and the state of a training run can be small too.
  const Words others{"model",         "pytorch_model", "diffusion_pytorch_model",
                     "adapter_model", "openvino",      "consolidated",
                     "optimizer",     "scheduler",     "scaler",
                     "rng_state",     "training_args"};
  return bytes <= 16 * MiB && ends_with_any(name, {".pt", ".pth", ".bin"}) &&
         std::ranges::none_of(others, [&](auto start) { return name.starts_with(start); });
}

bool is_foreign_index(std::string_view name) {
  auto rest = strip_suffix(name, ".json");
  if (!rest) return false;
  std::string variant;
  take_variant(*rest, variant);
  rest = strip_suffix(*rest, ".index");
  if (!rest) return false;
  take_variant(*rest, variant);
  return is_foreign_weights(*rest);
}

bool is_config_file(std::string_view name) {
  return is_one_of(name, {"config.json", "params.json"});
}

bool is_pipeline_file(std::string_view name) {
  return is_one_of(name, {"model_index.json", "modular_model_index.json", "modules.json"});
}

}  // namespace unquant
