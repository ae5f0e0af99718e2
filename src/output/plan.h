// The whole output, down to every offset, before any weight is read.
#pragma once

#include <map>

#include "checkpoint/side_files.h"
#include "engine/budget.h"
#include "engine/view.h"
#include "model/model.h"

namespace unquant {

enum class OnOverflow : u8 { error, saturate, inf };

/// What decides the files of an output, and what planning and writing them may use.
struct OutputOptions {
  Path destination;
  Resources resources;
  TypeOptions types;
  std::optional<u64> max_shard_bytes;
  OnOverflow on_overflow = OnOverflow::error;
};

/// --part I/N
struct Share {
  u64 index = 0;
  u64 count = 1;
};

/// In the order of publishing. A loader starts from the last kinds, so they come in last.
enum class FileRole : u8 { shard, side_file, index, config };

/// Its bytes are `text`, then `tensors` at their offsets; or else those of `original`.
struct PlannedFile {
  FileRole role = FileRole::shard;
  Path name;  ///< Relative to the plan's folder.
  std::string text;
  ViewList tensors;          ///< In the order in which they are best made.
  std::vector<u64> offsets;  ///< Of each tensor, in the file.
  u64 paddings = 0;          ///< How many of `tensors` are only the zeros between others.
  std::unique_ptr<Input> original;
  u64 size = 0;
  u32 permissions = usual_permissions;
};

/// The names that a set's shards and index have, whatever their number.
struct Stem {
  Path folder;
  std::string stem;
  std::string variant;
  std::string own_name{};  ///< Copied from `WeightSet`.
};

struct TensorCount {
  u64 tensors = 0;
  u64 bytes = 0;
};

/// What becomes of the source's tensors.
struct PlanSummary {
  std::map<std::string, TensorCount> decoded;  ///< By format.
  TensorCount cast;
  TensorCount kept;
  TensorCount adapted;  ///< Neither decoded nor cast, but changed by an adapter.
  u64 kept_f32 = 0;     ///< Kept although another type was asked for.
  u64 dropped = 0;
  u64 unselected = 0;
  std::set<DType> decoded_types;
  u64 input_bytes = 0;
  /// Files and folders of the source that are not copied, and a state dict's values that are no
  /// tensors.
  std::vector<std::string> skipped;
  std::string state_dict;  ///< The path of the one that was read, if there was a choice.
  std::vector<std::string> from_base;  ///< The tensors that --like has copied.
};

struct Plan {
  Path folder;
  std::string file_name;           ///< The name of DEST if that is a file; else empty.
  std::vector<PlannedFile> files;  ///< By role.
  std::vector<Stem> stems;
  /// By folder, the groups of side files that would override the plan's, were DEST to keep any.
  std::map<Path, std::set<SideGroup>> superseded;
  PlanSummary summary;

  /// The checkpoints that it reads. None of their files is ever replaced, and none may change.
  std::vector<const Checkpoint*> inputs;

  /// Set for `quantize`, which takes no value that is not finite from a tensor that it casts.
  bool encodes = false;

  /// One of `files` that is left out if DEST has a file of that name already.
  std::optional<Path> optional_file;

  bool single_file() const { return !file_name.empty() && files.size() == 1; }

  /// The shards come first among `files`.
  size_t shard_count() const;

  /// The subfolders of `folder` that files go to, at any depth.
  std::set<Path> subfolders() const;

  /// Whether a file of this name would contradict the output, or override a part of it.
  bool supersedes(const Path& name) const;
};

/// The metadata of a set, less what describes its quantization.
Metadata dense_metadata(const WeightSet& weights);

/// Lets a command change the tensors and configs that `convert` would write.
class PlanEdit {
 public:
  PlanEdit() = default;
  PlanEdit(const PlanEdit&) = delete;
  PlanEdit& operator=(const PlanEdit&) = delete;
  virtual ~PlanEdit() = default;

  /// Returns the bundles of the new views, as `PlanBuilder::add_set` takes them.
  virtual std::vector<u64> edit_views(const ModelSet& set, ViewList& views) = 0;
  virtual std::string edit_config(const Path& name, std::string text) const = 0;
};

/// The plan has no shard if the selection leaves no tensor, which is then reported.
Plan make_plan(const Model& model, const OutputOptions& options, Findings& findings,
               PlanEdit* edit = nullptr);

/// The shards of one `--part` job, as positions in `plan.files`. Every job computes the same
/// shares.
std::vector<size_t> share_of(const Plan& plan, const Share& share);

}  // namespace unquant
