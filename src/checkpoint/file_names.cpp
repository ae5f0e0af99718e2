#include "checkpoint/file_names.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/text.h"
#include "container/container.h"

namespace unquant {
namespace {

constexpr std::string_view work_mark = ".unquant-";

// In the order of `WorkName::Stage`.
constexpr std::array<std::string_view, 4> stage_suffixes{"", ".clearing", ".publishing",
                                                         ".discarded"};

std::string dotted(std::string_view text) { return text.empty() ? "" : fmt::format(".{}", text); }

}  // namespace

std::string WorkName::text() const {
  return dotted(file)
      .append(work_mark)
      .append(fingerprint)
      .append(dotted(attempt))
      .append(stage_suffixes[static_cast<size_t>(stage)]);
}

std::optional<WorkName> parse_work_name(std::string_view name) {
  const size_t mark = name.rfind(work_mark);
  if (!name.starts_with('.') || mark == std::string_view::npos) return std::nullopt;
  WorkName parsed;
  if (mark > 0) parsed.file = name.substr(1, mark - 1);
  std::string_view rest = name.substr(mark + work_mark.size());
  parsed.fingerprint = rest.substr(0, rest.find_first_not_of("0123456789abcdef"));
  rest.remove_prefix(parsed.fingerprint.size());
  for (size_t stage = 1; stage < stage_suffixes.size(); ++stage) {
    if (!rest.ends_with(stage_suffixes[stage])) continue;
    parsed.stage = static_cast<WorkName::Stage>(stage);
    rest.remove_suffix(stage_suffixes[stage].size());
    parsed.attempt = rest.substr(std::min<size_t>(rest.size(), 1));
    break;
  }
  if (parsed.fingerprint.size() != fingerprint_digits || parsed.text() != name) return std::nullopt;
  return parsed;
}

std::optional<Round> round_of(std::string_view name) {
  const size_t dot = name.find('.');
  if (!name.starts_with('r') || dot == std::string_view::npos) return std::nullopt;
  const auto number = parse_count(name.substr(1, dot - 1));
  if (!number) return std::nullopt;
  return Round{*number, is_one_of(name.substr(dot + 1), {"finished", "abandoned"})};
}

Round last_round(std::span<const std::string> names) {
  Round last;
  for (const std::string& name : names) {
    const Round round = round_of(name).value_or(Round{});
    if (std::pair(round.number, round.ended) > std::pair(last.number, last.ended)) last = round;
  }
  return last;
}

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

/// For SHARDS[.VARIANT].index[.VARIANT].json: returns SHARDS, and sets `variant`.
std::optional<std::string> strip_index_suffix(std::string_view name, std::string& variant) {
  auto rest = strip_suffix(name, ".json");
  if (!rest) return std::nullopt;
  take_variant(*rest, variant);
  rest = strip_suffix(*rest, ".index");
  if (rest) take_variant(*rest, variant);
  return rest;
}

}  // namespace

bool has_shard_extension(std::string_view name) {
  return container_named(name) == &safetensors_container();
}

std::optional<WeightsName> parse_weights_name(std::string_view name) {
  WeightsName parsed;
  const auto indexed = strip_index_suffix(name, parsed.variant);
  parsed.is_index = indexed.has_value();
  const std::string_view rest = indexed ? *indexed : name;
  if (!has_shard_extension(rest)) return std::nullopt;
  parsed.stem = rest.substr(0, rest.rfind('.'));
  take_variant(parsed.stem, parsed.variant);
  take_numbers(parsed);
  take_variant(parsed.stem, parsed.variant);
  if (!parsed.variant.empty() && !is_standard_stem(parsed.stem)) {
    parsed.stem += dotted(parsed.variant);
    parsed.variant.clear();
  }
  return parsed;
}

std::optional<WeightsName> parse_any_weights_name(std::string_view name) {
  if (auto parsed = parse_weights_name(name)) return parsed;
  auto renamed = replace_stars(name, "*.bin", "*.safetensors");
  if (!renamed) renamed = replace_stars(name, "*.bin.index*", "*.safetensors.index*");
  auto parsed = renamed ? parse_weights_name(*renamed) : std::nullopt;
  if (parsed && is_one_of(parsed->stem, {"pytorch_model", "pytorch_model_fsdp"}))
    parsed->stem = "model";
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

bool is_torch_file(std::string_view name) {
  return ends_with_any(lowercase(name), {".bin", ".pt", ".pth", ".ckpt"});
}

bool is_foreign_weights(std::string_view name) {
  return is_torch_file(name) || (container_named(name) && !has_shard_extension(name)) ||
         ends_with_any(lowercase(name),
                       {".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".tflite", ".distcp"});
}

std::optional<std::string> safetensors_stem_of(std::string_view name) {
  if (name.ends_with(".index.json")) name.remove_suffix(std::string_view(".index.json").size());
  if (name == "pytorch_model.bin") return "model";
  if (name == "diffusion_pytorch_model.bin") return "diffusion_pytorch_model";
  return std::nullopt;
}

bool is_training_state(std::string_view name) {
  const std::string_view stem = name.substr(0, name.find('.'));
  const std::string_view unnumbered = stem.substr(0, stem.find_last_not_of("0123456789_-") + 1);
  return starts_with_any(name, {"optimizer", "optim_", "optim.", "rng_state", "extra_state_",
                                "training_args", "pytorch_model_fsdp"}) ||
         name == "meta.pt" || is_one_of(unnumbered, {"scheduler", "scaler", "cal_data"}) ||
         ends_with_any(stem, {"model_states", "optim_states"}) ||
         (stem.ends_with("_states") && has_shard_extension(name));
}

bool is_training_record(std::string_view given, bool is_folder) {
  const std::string name = lowercase(given);
  if (is_folder) {
    return is_one_of(name, {"wandb", "mlruns", "runs", "logs", "lightning_logs", "swanlog",
                            "tensorboard", "completions", "venv", "__pycache__"}) ||
           starts_with_any(name,
                           {"global_step", "checkpoint-", "optimizer_", "pytorch_model_fsdp_"});
  }
  // PBS and Grid Engine name a job's output NAME.o1234, and its errors NAME.e1234.
  const std::string_view ending = last_component(name);
  const bool is_job_log =
      ending != name && starts_with_any(ending, {"o", "e"}) && is_digits(ending.substr(1));
  return is_one_of(name, {"trainer_state.json", "log.txt", "fsdp_config.json", "latest",
                          "recipe.yaml"}) ||
         contains(name, ".log.") ||
         ends_with_any(name,
                       {".log", "_log.txt", ".out", ".err", ".jsonl", ".parquet", ".arrow"}) ||
         starts_with_any(name, {"random_states", "events.out.tfevents", "wandb-", "zero_to_",
                                "training_args."}) ||
         is_job_log;
}

bool may_hold_secret(std::string_view given) {
  const std::string name = lowercase(given);
  if (name.ends_with(".py")) return false;
  return ends_with_any(name, {".env", ".pem", ".key", ".p12"}) ||
         is_one_of(name.substr(0, name.find('.')),
                   {"token", "hf_token", "hf-token", "access_token", "api_key", "secret", "secrets",
                    "credentials", "id_rsa", "id_ecdsa", "id_ed25519"});
}

std::optional<std::string_view> unfinished_download_of(std::string_view name) {
  const size_t dot = name.rfind('.');
  if (dot == std::string_view::npos ||
      !is_one_of(lowercase(name.substr(dot + 1)),
                 {"part", "partial", "incomplete", "crdownload", "download", "aria2", "tmp"}))
    return std::nullopt;
  return name.substr(0, dot);
}

bool is_small_asset(std::string_view name, u64 bytes) {
  // Old copies of the weights and the state of a training run can be small too.
  return bytes <= 16 * MiB && ends_with_any(lowercase(name), {".pt", ".pth", ".bin"}) &&
         !is_training_state(name) &&
         !starts_with_any(name, {"model", "pytorch_model", "diffusion_pytorch_model",
                                 "adapter_model", "openvino", "consolidated"});
}

bool is_foreign_index(std::string_view name) {
  std::string variant;
  const auto indexed = strip_index_suffix(name, variant);
  return indexed && is_foreign_weights(*indexed);
}

bool is_config_file(std::string_view name) {
  return is_one_of(name, {"config.json", "params.json"});
}

bool is_pipeline_file(std::string_view name) {
  return is_one_of(name, {"model_index.json", "modular_model_index.json", "modules.json"});
}

}  // namespace unquant
