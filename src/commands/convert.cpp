#include "commands/convert.h"

#include <algorithm>

#include "base/hash.h"
#include "engine/engine.h"
#include "engine/view.h"
#include "kernels/cpu/cpu_decoder.h"
#include "output/guards.h"

namespace unquant {
namespace {

/// Loaders apply an adapter that they find in a model's folder, which would add it a second time.
void refuse_adapter_as_destination(const Path& adapter, const Path& destination) {
  const auto given = find_file(adapter);
  const auto folder = given && !given->is_folder() ? find_file(folder_of(adapter)) : given;
  const auto target = find_file(destination);
  if (!folder || !target || !folder->same_inode(*target)) return;
  fail(Code::dest_is_source, {destination.string()},
       "DEST is the folder of the adapter, which loaders would then apply twice; choose another");
}

void scan_adapter(Adapter& adapter, Resources resources, Findings& findings) {
  std::deque<OutputTensor> tensors;
  ViewList views;
  for (const StoredTensor* stored : adapter.used) {
    if (!is_dense_float(stored->dtype)) continue;
    // F64 is cast, which finds the values that F32 cannot hold.
    const bool is_cast = stored->dtype == DType::F64;
    views.push_back(
        {&tensors.emplace_back(*stored), {is_cast ? DType::F32 : stored->dtype}, !is_cast});
  }
  if (views.empty()) return;
  resources.device = Resources::Device::cpu;
  resources.chunk_rows = 0;
  resources.threads = 1;  // So that the values come in order.
  Engine engine(resources, Workload({&views, 1}), findings);
  adapter.weights.file->expect_whole(resources.max_memory > 0 ? 0 : 16 * MiB);
  AnomalyLog log;
  Hash hash;
  hash.add(adapter.checksum);
  engine.stream({&views, 1}, [&](Chunk chunk) {
    const View& view = chunk.view;
    if (view.verbatim) chunk.anomalies += count_non_finite(view.output.dtype, chunk.bytes);
    log.add(chunk);
    hash.add_bytes(chunk.bytes);
  });
  adapter.checksum = hash.value();
  adapter.weights.file->check_hash();
  for (const auto& [view, seen] : log.entries()) {
    Finding finding =
        non_finite_finding(*view.tensor, {seen.nans, seen.infinities + seen.overflows});
    finding.code = Code::bad_adapter;
    findings.add(std::move(finding));
  }
}

}  // namespace

const OutputTensor* find_unequal(const ViewList& first, const ViewList& second, Resources resources,
                                 Findings& findings) {
  struct Unequal {
    const OutputTensor* tensor;
  };
  const auto floats = [](const Chunk& chunk) {
    std::vector<float> values(chunk.end - chunk.begin);
    cast_floats(chunk.view.output.dtype, chunk.bytes.data(), values.size(), DType::F32,
                values.data());
    return values;
  };
  if (first.empty()) return nullptr;
  resources.device = Resources::Device::cpu;
  try {
    Engine(resources, Workload({&first, 1}, {&second, 1}), findings)
        .zip(first, second, [&](const Chunk& x, const Chunk& y) {
          // Zeros of either sign are equal.
          if (!std::ranges::equal(x.bytes, y.bytes) && floats(x) != floats(y))
            throw Unequal{x.view.tensor};
        });
    return nullptr;
  } catch (const Unequal& unequal) {
    return unequal.tensor;
  }
}

ModelOptions ConvertOptions::loading() const {
  ModelOptions options = model;
  options.source.destination = destination;
  options.source.copies_torch_components = adapters.empty() && !types.dtype && !types.cast_all &&
                                           !options.source.like && options.include.empty() &&
                                           options.exclude.empty();
  return options;
}

DeliveryOptions ConvertOptions::delivery() const {
  return {resources, model.source.io, on_overflow, share, overwrite, sync, dry_run};
}

std::vector<Adapter> merge_adapters(const ConvertOptions& options, Model& model,
                                    ModelLoader& loader, Findings& findings, MergeReport& report) {
  std::vector<Adapter> adapters;
  for (const AdapterChoice& choice : options.adapters) {
    refuse_adapter_as_destination(choice.path, options.destination);
    if (auto adapter = open_adapter(choice, model.checkpoint, findings))
      adapters.push_back(std::move(*adapter));
  }
  for (Adapter& adapter : adapters) {
    if (!findings.failed()) scan_adapter(adapter, options.resources, findings);
  }
  if (adapters.empty() || findings.failed()) return adapters;
  const auto same_values = [&](const OutputTensor& a, const OutputTensor& b) {
    return !find_unequal({{&a, {DType::F32}}}, {{&b, {DType::F32}}}, options.resources, findings);
  };
  report = apply_adapters(adapters, model, loader, same_values, findings);
  return adapters;
}

void refuse_unfitting_config(const Config& config, const MergeReport& merge, Findings& findings) {
  if (!config.model.is_object()) return;
  const auto report = [&](Code code, const std::string& setting) {
    findings.add(
        code, {config.path},
        "it does not fit the merged weights, and no config is written with "
        "them; give folders as the source and DEST, or set {} in a copy and pass --allow {}",
        setting, info(code).name);
  };
  if (merge.untied) report(Code::tied_head, "tie_word_embeddings to false");
  if (merge.new_class)
    report(Code::config_shape,
           fmt::format("the labels, and architectures to {},", *merge.new_class));
  if (merge.vocab_size)
    report(Code::config_shape, fmt::format("vocab_size to {}", *merge.vocab_size));
}

void convert(const ConvertOptions& options, Findings& findings, Progress& progress,
             ConvertReport& report) {
  refuse_bad_destination(options.source, options.destination);
  refuse_other_container(options.destination);
  if (const auto& base = options.model.source.like)
    refuse_bad_destination(*base, options.destination);
  ModelLoader loader(options.loading());
  const auto model = loader.load(options.source, findings);
  const auto adapters = merge_adapters(options, *model, loader, findings, report.merge);
  loader.finish(findings);
  refuse_member_of_source(options.destination, *model);
  if (model->sets.empty()) return;

  Plan plan = make_plan(*model, options, findings);
  if (plan.shard_count() == 0) return;
  if (std::ranges::count(plan.files, FileRole::config, &PlannedFile::role) == 0)
    refuse_unfitting_config(model->sets.front().weights->config, report.merge, findings);
  deliver(plan, options.delivery(), findings, progress, report);
}

}  // namespace unquant
