#include "unit/kernels/cuda/conversion.h"

#include <cmath>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "commands/quantize/quantize.h"
#include "commands/validate/validate.h"
#include "container/safetensors.h"
#include "unit/kernels/owned_slice.h"

namespace unquant::test {
namespace {

namespace fs = std::filesystem;

struct Tensor {
  std::string name;
  DType dtype;
  std::vector<u64> shape;
  std::string bytes;
};

template <class T>
std::string first_bytes(const std::vector<T>& values, u64 count) {
  return {reinterpret_cast<const char*>(values.data()), count * sizeof(T)};
}

std::vector<Tensor> sample_tensors(bool nan, u64 times) {
  std::vector<Tensor> tensors;
  constexpr std::pair<u64, u64> shapes[] = {{520, 392}, {131, 77}, {384, 256}};
  for (const auto& [usual_rows, columns] : shapes) {
    const u64 rows = times * usual_rows;
    OwnedSlice fp8 = OwnedSlice::sample(kind_named("fp8-block"), rows, columns);
    for (float& scale : fp8.scales) scale = std::fabs(scale);
    if (nan && rows == 384) fp8.codes[50'000] = 0xFF;
    const std::string name = fmt::format("model.layers.{}.mlp.up_proj.weight", tensors.size() / 2);
    tensors.push_back(
        {name, DType::F8_E4M3, {rows, columns}, first_bytes(fp8.codes, rows * columns)});
    tensors.push_back({name + "_scale_inv",
                       DType::F32,
                       {ceil_div(rows, 128), ceil_div(columns, 128)},
                       first_bytes(fp8.scales, fp8.scales.size())});
  }

  constexpr u64 experts = 3;
  constexpr u64 rows = 200;
  constexpr u64 groups = 9;
  const OwnedSlice fp4 = OwnedSlice::sample(kind_named("mxfp4"), experts * rows, 32 * groups);
  std::string exponents = first_bytes(fp4.codes, experts * rows * groups);
  for (char& exponent : exponents) exponent = static_cast<char>(120 + (exponent & 7));
  const std::string name = "model.layers.3.mlp.experts.gate_up_proj";
  tensors.push_back({name + "_blocks",
                     DType::U8,
                     {experts, rows, groups, 16},
                     first_bytes(fp4.codes, experts * rows * groups * 16)});
  tensors.push_back({name + "_scales", DType::U8, {experts, rows, groups}, exponents});
  tensors.push_back({"model.norm.weight", DType::BF16, {64}, std::string(128, '?')});
  return tensors;
}

void write_file(const Path& path, const std::vector<Tensor>& tensors) {
  std::vector<HeaderEntry> entries;
  entries.reserve(tensors.size());
  for (const Tensor& each : tensors) {
    entries.push_back({each.name, each.dtype, each.shape, each.bytes.size()});
  }
  std::ofstream file(path, std::ios::binary);
  file << encode_header(entries, {});
  for (const Tensor& each : tensors) file << each.bytes;
}

/// For the one matrix whose shape suits a named scheme.
void write_adapter(const Path& folder, u64 rows) {
  constexpr u64 rank = 4;
  const std::string module = "base_model.model.model.layers.2.mlp.up_proj";
  fs::create_directory(folder);
  write_file(
      folder / "adapter_model.safetensors",
      {{module + ".lora_A.weight", DType::BF16, {rank, 256}, std::string(2 * rank * 256, '>')},
       {module + ".lora_B.weight", DType::BF16, {rows, rank}, std::string(2 * rank * rows, '=')}});
  std::ofstream(folder / "adapter_config.json")
      << R"({"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["up_proj"]})";
}

Outcome outcome_from(const EngineReport& engine, const Findings& findings) {
  Outcome outcome{engine.device, engine.chunks.value_or(cuda::ChunkCounts{}), {}, {}};
  for (const Finding& finding : findings.all()) outcome.findings.push_back(finding.code);
  return outcome;
}

size_t hash_of_file(const Path& path) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return std::hash<std::string>()(contents.str());
}

}  // namespace

Conversions::Conversions(bool nan, u64 times) {
  std::string pattern = fs::temp_directory_path() / "unquant-test-XXXXXX";
  if (!mkdtemp(pattern.data())) throw std::runtime_error("cannot make " + pattern);
  folder_ = pattern;
  fs::create_directory(folder_ / "source");
  write_file(folder_ / "source/model.safetensors", sample_tensors(nan, times));
  std::ofstream(folder_ / "source/config.json")
      << R"({"model_type": "llama", "quantization_config": )"
      << R"({"quant_method": "fp8", "weight_block_size": [128, 128]}})";
  write_adapter(folder_ / "adapter", 384 * times);
}

Conversions::~Conversions() {
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

void Conversions::prepare(ConvertOptions& options, const Path& source,
                          const Resources& resources) const {
  fs::remove_all(destination());
  options.source = source;
  options.destination = destination();
  options.resources = resources;
  options.model.source.io = io;
  options.max_shard_bytes = max_shard_bytes;
  options.sync = false;
}

Outcome Conversions::run(const Path& source, const Resources& resources) const {
  ConvertOptions options;
  prepare(options, source, resources);
  Findings findings;
  Progress progress;
  ConvertReport report;
  convert(options, findings, progress, report);
  return outcome_of(report, findings);
}

Outcome Conversions::quantize(const Resources& resources) const {
  QuantizeOptions options;
  prepare(options, folder_ / "source", resources);
  options.reference = options.source;
  options.scales = ScaleMode::fresh;
  Findings findings;
  Progress progress;
  QuantizeReport report;
  unquant::quantize(options, findings, progress, report);
  return outcome_of(report, findings);
}

Outcome Conversions::merge_and_quantize(const Resources& resources) const {
  QuantizeOptions options;
  prepare(options, folder_ / "source", resources);
  options.adapters = {{folder_ / "adapter"}};
  options.scheme = &*std::ranges::find(named_schemes(), "nvfp4", &NamedScheme::name);
  Findings findings({.allowed = {Code::unknown_architecture}});
  Progress progress;
  QuantizeReport report;
  unquant::quantize(options, findings, progress, report);
  return outcome_of(report, findings);
}

Outcome Conversions::validate(const Resources& resources) const {
  ValidateOptions options;
  options.sources = {folder_ / "source"};
  options.model.source.io = io;
  options.resources = resources;
  options.deep = true;
  Findings findings({.purpose = Policy::Purpose::validate_deep});
  Progress progress;
  ValidateReport report;
  unquant::validate(options, findings, progress, report);
  return outcome_from(report.engine.value(), findings);
}

DiffReport Conversions::diff(const Resources& resources) const {
  DiffOptions options;
  options.a = folder_ / "source";
  options.b = destination();
  options.model.source.io = io;
  options.resources = resources;
  Findings findings({.purpose = Policy::Purpose::compare});
  Progress progress;
  DiffReport report;
  unquant::diff(options, findings, progress, report);
  return report;
}

Outcome Conversions::outcome_of(const DeliveryReport& report, const Findings& findings) const {
  for (const Finding& finding : findings.all()) {
    if (finding.severity == Severity::error) throw Error(finding);
  }

  Outcome outcome = outcome_from(report.engine.value(), findings);
  for (const auto& file : fs::directory_iterator(destination())) {
    outcome.file_hashes[file.path().filename()] = hash_of_file(file.path());
  }
  return outcome;
}

}  // namespace unquant::test
