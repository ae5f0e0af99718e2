// Laying out the files of an output, once a command has decided on its tensors.
#pragma once

#include <functional>

#include "output/plan.h"

namespace unquant {

/// Whether the selection leaves nothing of a set. Written empty, it would load with random weights.
inline bool is_left_out(const ModelSet& set) {
  return set.unselected > 0 && set.tensors.empty() && set.refused.empty();
}

class PlanBuilder {
 public:
  /// Gives the output's text for the config `name`.
  using ConfigWriter = std::function<std::string(const Path& name, const Json& config)>;

  PlanBuilder(const OutputOptions& options, std::vector<const Checkpoint*> inputs);

  PlanSummary& summary() { return plan_.summary; }
  bool single_file() const { return !plan_.file_name.empty(); }

  /// The sets that are not left out. The files of the others will not be copied.
  std::vector<const ModelSet*> select_sets(const Model& model);

  /// Whether there are any sets to write. Throws if DEST cannot hold so many.
  bool check_set_count(size_t count, Findings& findings) const;

  /// Adds a set's shards and index. `bundles`, if given, has for each view the bytes of the views
  /// from it on that belong together; they get one shard if they fit in one.
  void add_set(Stem stem, ViewList views, const Metadata& metadata,
               std::span<const u64> bundles = {});

  /// After the last set. `files` are those of `source`, with any that the command has added.
  void add_side_files(const Checkpoint& source, SideFiles files, const ConfigWriter& write_config,
                      Findings& findings);

  Plan finish();

 private:
  bool has_weights_in(const Path& folder) const;
  std::set<Path> note_skipped(const Checkpoint& source);
  void add_side_file(const SideFiles& files, const Path& name, const ConfigWriter& write_config,
                     const Findings& findings);

  PlannedFile& add_text(FileRole role, Path name, std::string text);
  bool add_copy(FileRole role, const Path& name, std::unique_ptr<Input> original);

  const OutputOptions& options_;
  std::vector<const WeightSet*> left_out_;
  u64 held_bytes_ = 0;
  Plan plan_;
};

}  // namespace unquant
