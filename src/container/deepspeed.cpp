// DeepSpeed's ZeRO checkpoints, read as its script zero_to_fp32.py reads them.
//
// A model file has the names and shapes, and 16-bit weights at best. The F32 master weights are in
// each rank's optimizer file, flattened and without names:
//
//   stages 1 and 2   Each group of parameters is one flat array, which is cut among the ranks.
//   stage 3          Each parameter is cut among the ranks, and padded to equal parts. A rank's
//                    parts follow each other through its list of arrays.

#include <algorithm>

#include "base/json.h"
#include "base/text.h"
#include "base/threads.h"
#include "container/state_dict.h"
#include "container/torch_file.h"
#include "container/training.h"

namespace unquant {
namespace {

std::string model_file_name(std::optional<u64> rank) {
  return (rank ? fmt::format("zero_pp_rank_{}_", *rank) : "") + "mp_rank_00_model_states.pt";
}

/// Flat arrays that follow each other, from which parameters are taken in turn.
class FlatStream {
 public:
  void append(const TorchView& array) {
    const Piece& piece = array.piece;
    const Shape strides = piece.shape.size() == 1 ? piece.strides : row_major_strides(piece.shape);
    if (piece.strides != strides || dtype.value_or(array.dtype) != array.dtype)
      fail(Code::bad_pickle, {piece.file->path()},
           "its partitions are not flat arrays of one type");
    dtype = array.dtype;
    arrays_.push_back({piece.file, piece.offset, piece.shape.size() == 1 ? strides.front() : 1,
                       element_count(piece.shape)});
    left += arrays_.back().count;
  }

  /// Moves on by `count` elements, or to the end. They become pieces of a tensor, from `origin` on.
  void take(u64 count, u64 origin, std::vector<Piece>& pieces) {
    for (; count > 0 && next_ < arrays_.size(); next_ += arrays_[next_].count == 0 ? 1 : 0) {
      Array& array = arrays_[next_];
      const u64 taken = std::min(count, array.count);
      pieces.push_back({array.file, array.offset, {origin}, {taken}, {array.stride}});
      array.offset += taken * array.stride * dtype_width(*dtype);
      array.count -= taken;
      origin += taken;
      count -= taken;
      left -= taken;
    }
  }
  void skip(u64 count) {
    std::vector<Piece> unused;
    take(count, 0, unused);
  }

  std::optional<DType> dtype;
  u64 left = 0;

 private:
  struct Array {
    const Input* file;
    u64 offset;
    u64 stride;
    u64 count;
  };

  std::vector<Array> arrays_;
  size_t next_ = 0;
};

/// What is kept of a rank's files, whose pickles are large.
struct ZeroRank {
  bool is_stage_3 = false;
  std::vector<TorchView> masters;
  std::vector<std::vector<u64>> paddings;  ///< After each parameter, by group.
  std::map<std::string, TorchView, std::less<>> frozen;
};

class ZeroReader {
 public:
  ZeroReader(const Store& store, const Path& folder, const OpenOptions& options, ModelFiles& files)
      : store_(store),
        folder_(folder),
        options_(options),
        files_(files),
        names_(store.list(folder)),
        has_file_per_rank_(has_name("zero_pp_rank_*_model_states.pt")),
        file_(open_model_file(0)),
        model_(file_) {}

  void run() {
    const PyValue root = model_.root();
    if (root["mp_world_size"].count() > 1) refuse_parallel("mp_world_size is above 1");
    if (!root["param_shapes"].is(PyValue::Kind::none)) add_masters();
    add_module();
    header_.complete = true;
    files_.shards.front().header = std::move(header_);
    files_.widens_floats = true;
  }

 private:
  [[noreturn]] void refuse_parallel(std::string_view sign) const {
    fail(Code::unsupported, {folder_.string()},
         "{}, so the model is also cut by tensors, layers or experts; only its trainer knows how, "
         "so join it there",
         sign);
  }
  [[noreturn]] void refuse(std::string_view what) const {
    fail(Code::bad_pickle, {file_.path()}, "{}; the files may be from different saves", what);
  }

  bool has_name(std::string_view pattern) const {
    return std::ranges::any_of(names_,
                               [&](const auto& name) { return matches_stars(name, pattern); });
  }

  const Input& open_model_file(u64 rank) {
    for (const std::string& name : names_) {
      if (rank == 0 && starts_with_any(name, {"layer_", "expert_"}) && name.ends_with(".pt"))
        refuse_parallel("it has " + quote(name));
    }
    const auto own = has_file_per_rank_ ? std::optional(rank) : std::nullopt;
    return open_needed(store_, tidy(folder_ / model_file_name(own)), "the model's states", files_);
  }

  std::vector<ZeroRank> read_ranks(bool has_frozen_parts) {
    const u64 count = model_.root()["dp_world_size"].count().value_or(0);
    if (count == 0) refuse("it states no dp_world_size");
    const bool is_bf16 = has_name("bf16_zero_pp_rank_*");
    std::vector<std::pair<const Input*, const Input*>> inputs;
    for (u64 rank = 0; rank < count; ++rank) {
      const std::string name =
          fmt::format("{}zero_pp_rank_{}_mp_rank_00_optim_states.pt", is_bf16 ? "bf16_" : "", rank);
      const Input& masters =
          open_needed(store_, tidy(folder_ / name),
                      fmt::format("the master weights of rank {} of {}", rank, count), files_);
      inputs.emplace_back(&masters, has_frozen_parts && rank > 0 ? &open_model_file(rank) : &file_);
    }

    std::vector<ZeroRank> ranks(count);
    for_each_in_parallel(count, header_readers(file_, options_.threads), [&](u64 rank) {
      ranks[rank] = read_masters(*inputs[rank].first);
      if (!has_frozen_parts) return;
      const Input& file = *inputs[rank].second;
      const TorchFile saved(file);
      for (const auto& [name, part] :
           named_members(saved.root()["frozen_param_fragments"], file.path()))
        ranks[rank].frozen.emplace(name, saved.view(part, name));
    });
    return ranks;
  }

  static ZeroRank read_masters(const Input& file) {
    const TorchFile saved(file);
    const PyValue state = saved.root()["optimizer_state_dict"];
    ZeroRank rank;
    rank.is_stage_3 = !state["fp32_flat_groups"].is(PyValue::Kind::none);
    const char* key = rank.is_stage_3 ? "fp32_flat_groups" : "single_partition_of_fp32_groups";
    if (state[key].items().empty())
      fail(Code::unsupported, {file.path()}, "it holds no master weights in a form that is known");
    for (const PyValue& array : state[key].items()) rank.masters.push_back(saved.view(array, key));
    u64 total = 0;
    for (const PyValue& group : state["param_alignment_paddings"].items()) {
      total += group.items().size();
      if (total > max_state_dict_tensors) break;
      std::vector<u64>& paddings = rank.paddings.emplace_back();
      for (const PyValue& each : group.items()) paddings.push_back(each.count().value_or(0));
    }
    return rank;
  }

  void add_masters() {
    const PyValue root = model_.root();
    const auto frozen = named_members(root["frozen_param_shapes"], file_.path());
    const std::vector<ZeroRank> ranks = read_ranks(has_file_per_rank_ && !frozen.empty());
    // Old versions had one group, and no list of them.
    const PyValue shapes = root["param_shapes"];
    const auto groups = shapes.is(PyValue::Kind::dict) ? std::span(&shapes, 1) : shapes.items();
    for (const ZeroRank& rank : ranks) {
      if (rank.is_stage_3 != ranks.front().is_stage_3 ||
          (!rank.is_stage_3 && rank.masters.size() != groups.size()))
        refuse("the ranks disagree on the stage, or on the groups of parameters");
      for (const TorchView& array : rank.masters) header_.summed.push_back(array.storage);
    }
    if (!ranks.front().is_stage_3) {
      for (size_t group = 0; group < groups.size(); ++group) add_group(groups[group], group, ranks);
      return;
    }

    std::vector<FlatStream> streams(ranks.size());
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      for (const TorchView& array : ranks[rank].masters) streams[rank].append(array);
    }
    for (const PyValue& group : groups) {
      for (const NamedValue& each : named_members(group, file_.path()))
        add_parameter(each, streams);
    }
    if (std::ranges::any_of(streams, &FlatStream::left))
      refuse("a rank has more master weights than the parameters take");
    for (const NamedValue& each : frozen) add_frozen(each, ranks);
  }

  void add_group(PyValue shapes, size_t group, std::span<const ZeroRank> ranks) {
    FlatStream stream;
    for (const ZeroRank& rank : ranks) stream.append(rank.masters[group]);
    const auto& paddings = ranks.front().paddings;
    const auto parameters = named_members(shapes, file_.path());
    for (size_t i = 0; i < parameters.size(); ++i) {
      add_parameter(parameters[i], {&stream, 1});
      if (group < paddings.size() && i < paddings[group].size()) stream.skip(paddings[group][i]);
    }
    // A group is padded so that each rank has an even number of elements.
    if (stream.left >= 2 * ranks.size())
      refuse("the ranks have more master weights than the parameters take");
  }

  void add_frozen(const NamedValue& parameter, std::span<const ZeroRank> ranks) {
    std::vector<FlatStream> streams(ranks.size());
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      const auto part = ranks[rank].frozen.find(parameter.name);
      if (part == ranks[rank].frozen.end()) refuse("a rank lacks " + quote(parameter.name));
      streams[rank].append(part->second);
      header_.summed.push_back(part->second.storage);
    }
    add_parameter(parameter, streams);
  }

  /// Takes an equal part of the parameter from each stream.
  void add_parameter(const NamedValue& parameter, std::span<FlatStream> streams) {
    const auto shape = parameter.value.counts();
    const auto count = shape ? checked_product(*shape) : std::nullopt;
    if (!count) refuse(quote(parameter.name) + " has no shape");
    const u64 each = ceil_div(*count, streams.size());
    std::vector<Piece> pieces{{&file_, 0, {0}, {0}, {1}}};
    for (size_t rank = 0; rank < streams.size(); ++rank) {
      if (streams[rank].dtype != streams.front().dtype) refuse("the ranks disagree on a type");
      const u64 origin = std::min(rank * each, *count);
      const u64 taken = std::min(each, *count - origin);
      streams[rank].take(taken, origin, pieces);
      streams[rank].skip(each - taken);
    }
    add_assembled(header_, {file_.path(), std::string(parameter.name)}, *streams.front().dtype,
                  *shape, std::move(pieces));
    if (!places_.emplace(parameter.name, header_.tensors.size() - 1).second)
      refuse(quote(parameter.name) + " is in two groups");
  }

  /// Adds buffers, frozen weights and tied weights, which have no masters of their own.
  void add_module() {
    const auto shared = named_members(model_.root()["shared_params"], file_.path());
    std::unordered_map<std::string_view, std::string_view> sources;
    for (const auto& [name, source] : shared) sources.emplace(name, source.text());
    const auto members = named_members(model_.root()["module"], file_.path());
    if (members.empty() && places_.empty()) refuse("it holds no module");

    for (const NamedValue& member : members) {
      const auto source = sources.find(member.name);
      if (places_.contains(member.name) ||
          (source != sources.end() && places_.contains(source->second)))
        continue;
      if (!is_torch_tensor(member.value)) {
        header_.skipped.emplace_back(member.name);
        continue;
      }
      add_if_supported(header_, [&] {
        const TorchView view = model_.view(member.value, member.name);
        if (has_file_per_rank_ && view.piece.shape == Shape{0}) {
          fail(Code::hole, {file_.path(), std::string(member.name)},
               "no rank has saved the values of {}; was it frozen, and excluded from the save?",
               quote(member.name));
        }
        add_torch_tensor(header_, member.name, view);
        places_.emplace(member.name, header_.tensors.size() - 1);
      });
    }
    for (const auto& [name, source] : shared) {
      const auto place = places_.find(source.text());
      if (place == places_.end() || places_.contains(name)) continue;
      StoredTensor copy = header_.tensors[place->second];
      copy.name = name;
      copy.transposed = nullptr;
      header_.tensors.push_back(std::move(copy));
    }
  }

  const Store& store_;
  const Path& folder_;
  const OpenOptions& options_;
  ModelFiles& files_;
  const std::vector<std::string> names_;
  const bool has_file_per_rank_;
  const Input& file_;
  const TorchFile model_;
  std::unordered_map<std::string_view, size_t> places_;  // In the header's tensors.
  Header header_;
};

/// The folder of the step that the file `latest` names.
Path latest_step(const Store& store, const Path& path) {
  const std::string text = store.open(path, Store::Content::other)->read_start(4 * KiB);
  const std::string_view name = trimmed(without_mark(text));
  if (!stays_inside(name))
    fail(Code::unsafe_path, {path.string()}, "{} is not a folder of the checkpoint", quote(name));
  return tidy(folder_of(path) / name);
}

bool is_deepspeed_name(std::string_view name) {
  return name == "latest" || (contains(name, "mp_rank_") &&
                              ends_with_any(name, {"_model_states.pt", "_optim_states.pt"}));
}

void open_deepspeed(const Store& store, const Path& path, const OpenOptions& options,
                    Findings& /*findings*/, ModelFiles& files) {
  const Path folder = path.filename() == "latest" ? latest_step(store, path) : folder_of(path);
  ZeroReader(store, folder, options, files).run();
}

}  // namespace

Container deepspeed_row() {
  return {.name = "DeepSpeed", .find = find_first<is_deepspeed_name>, .open = open_deepspeed};
}

}  // namespace unquant
