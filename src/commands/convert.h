// The `convert` command, and what `quantize` has in common with it.
#pragma once

#include "adapter/apply.h"
#include "output/delivery.h"

namespace unquant {

struct ConvertOptions : OutputOptions {
  Path source;
  std::vector<AdapterChoice> adapters;  ///< Merged in this order.
  ModelOptions model;
  std::optional<Share> share;
  bool overwrite = false;
  bool sync = true;
  bool dry_run = false;

  ModelOptions loading() const;
  DeliveryOptions delivery() const;
};

struct ConvertReport : DeliveryReport {
  MergeReport merge;
};

/// Opens the adapters of `options`, and applies them to `model`, which then points into them. Each
/// is read through once, so that a value which is not finite is refused before anything is written,
/// and so that its checksum covers its values.
std::vector<Adapter> merge_adapters(const ConvertOptions& options, Model& model,
                                    ModelLoader& loader, Findings& findings, MergeReport& report);

/// Compares two lists of floats whose sizes and types agree, until it finds a difference. Returns
/// that tensor of `first`, or null.
const OutputTensor* find_unequal(const ViewList& first, const ViewList& second, Resources resources,
                                 Findings& findings);

/// Reports each setting that the merge has changed, for an output that is written with no config.
/// Loaders would use the old `config`, and under that may pass over a new head in silence.
void refuse_unfitting_config(const Config& config, const MergeReport& merge, Findings& findings);

/// Fills `report` as far as it gets, even if it then throws `Error`.
void convert(const ConvertOptions& options, Findings& findings, Progress& progress,
             ConvertReport& report);

}  // namespace unquant
