// A file for each rank, with that rank's part of every tensor as a `DTensor`. verl saves FSDP so.
//
// The ranks form a grid, the mesh. For each axis of the mesh, a placement says whether the ranks
// along it hold copies of the tensor, or each a slice of one of its axes. PyTorch defines them in
// torch/distributed/tensor/placement_types.py.

#include <algorithm>

#include "base/text.h"
#include "base/threads.h"
#include "container/state_dict.h"
#include "container/torch_file.h"
#include "container/training.h"

namespace unquant {
namespace {

std::string rank_file_name(u64 ranks, u64 rank) {
  return fmt::format("model_world_size_{}_rank_{}.pt", ranks, rank);
}

/// The number of ranks that a rank file's name states.
std::optional<u64> world_size_in(std::string_view name) {
  const auto count = replace_stars(name, "model_world_size_*_rank_*.pt", "*_*");
  const auto ranks = count ? parse_count(split(*count, '_').front()) : std::nullopt;
  return ranks > 0 ? ranks : std::nullopt;
}

bool is_rank_file(std::string_view name) { return world_size_in(name).has_value(); }

struct Placement {
  std::optional<u64> axis;  ///< Nothing if the ranks hold copies.
  u64 split_factor = 0;     ///< If it is not 0, later placements cut the axis first, into so many.

  bool operator==(const Placement&) const = default;
};

/// All that the ranks agree on about a tensor.
struct ShardedTensor {
  std::string name;
  DType dtype;
  Shape shape;
  std::vector<Placement> placements;

  bool operator==(const ShardedTensor&) const = default;
};

struct RankPart {
  u64 rank;
  Shape coordinate;  ///< In the tensor's mesh, and 0 along the axes that hold copies.
  Piece piece;
  SummedBytes storage;
};

Placement read_placement(PyValue placement, size_t rank, const Location& location) {
  if (placement.name() == "Replicate") return {};
  const bool is_strided = placement.name() == "_StridedShard";
  if (!is_strided && placement.name() != "Shard")
    refuse_torch_tensor(location, "has the placement " + quote(placement.name()));
  const i64 axis = placement["dim"].integer().value_or(INT64_MAX);
  const auto axes = static_cast<i64>(rank);
  const u64 split_factor = placement["split_factor"].count().value_or(0);
  if (axis < -axes || axis >= axes || (is_strided && split_factor == 0))
    fail(Code::bad_pickle, location, "a placement of {} is malformed", quote(location.tensor));
  return {axis < 0 ? axis + axes : axis, is_strided ? split_factor : 0};
}

std::pair<ShardedTensor, RankPart> read_part(const TorchFile& saved, const NamedValue& member,
                                             const std::string& file, u64 rank) {
  const Location location{file, std::string(member.name)};
  const PyValue attributes = dtensor_attributes(member.value);
  const bool is_plain = attributes.is(PyValue::Kind::none);
  TorchView view = saved.view(is_plain ? member.value : attributes["_local_tensor"], member.name);
  const auto shape = torch_shape(member.value);
  const auto placements = attributes["_spec"]["placements"].items();
  std::optional<Shape> coordinate =
      is_plain ? Shape() : attributes["_spec"]["mesh"]["_coordinate_on_dim"].counts();
  if (!shape || !coordinate || coordinate->size() != placements.size())
    fail(Code::bad_pickle, location, "{} has no place in a mesh", quote(member.name));

  ShardedTensor tensor{location.tensor, view.dtype, *shape, {}};
  for (size_t i = 0; i < placements.size(); ++i) {
    tensor.placements.push_back(read_placement(placements[i], shape->size(), location));
    if (!tensor.placements.back().axis) (*coordinate)[i] = 0;
  }
  return {std::move(tensor),
          RankPart{rank, std::move(*coordinate), std::move(view.piece), view.storage}};
}

/// The axes of the mesh, in the order in which they cut the tensor.
std::vector<size_t> cutting_order(const ShardedTensor& tensor, const Shape& mesh,
                                  const Location& location) {
  std::vector<size_t> order;
  std::vector<size_t> strided;
  for (size_t i = 0; i < mesh.size(); ++i) {
    const Placement& placement = tensor.placements[i];
    if (placement.axis) (placement.split_factor == 0 ? order : strided).push_back(i);
  }
  for (const size_t i : strided) {
    u64 later_cuts = 1;
    for (const size_t other : order) {
      if (tensor.placements[other].axis == tensor.placements[i].axis)
        later_cuts *= other > i ? mesh[other] : 0;
    }
    if (later_cuts != tensor.placements[i].split_factor)
      refuse_torch_tensor(location, "is cut by a _StridedShard into slices that take turns");
    order.push_back(i);
  }
  return order;
}

std::vector<Piece> place_parts(const ShardedTensor& tensor, std::vector<RankPart> parts,
                               const Location& location, Header& header) {
  std::ranges::sort(parts, {},
                    [](const RankPart& part) { return std::tie(part.coordinate, part.rank); });
  const auto copies = std::ranges::unique(parts, {}, &RankPart::coordinate);
  parts.erase(copies.begin(), copies.end());
  Shape mesh(tensor.placements.size());
  for (const RankPart& part : parts) {
    for (size_t i = 0; i < mesh.size(); ++i) mesh[i] = std::max(mesh[i], part.coordinate[i] + 1);
  }

  const std::vector<size_t> order = cutting_order(tensor, mesh, location);
  std::vector<Piece> pieces;
  for (RankPart& part : parts) {
    Shape origin(tensor.shape.size());
    Shape shape = tensor.shape;
    for (const size_t i : order) {
      const u64 axis = *tensor.placements[i].axis;
      const u64 each = ceil_div(shape[axis], mesh[i]);
      const u64 begin = std::min(each * part.coordinate[i], shape[axis]);
      origin[axis] += begin;
      shape[axis] = std::min(each, shape[axis] - begin);
    }
    if (part.piece.shape != shape && element_count(shape) + element_count(part.piece.shape) > 0) {
      fail(Code::bad_pickle, {part.piece.file->path(), tensor.name},
           "its part of {} is {}, where the placements call for {}; the files may be from "
           "different saves",
           quote(tensor.name), shape_text(part.piece.shape), shape_text(shape));
    }
    header.summed.push_back(part.storage);
    pieces.emplace_back(std::move(part.piece)).origin = std::move(origin);
  }
  return pieces;
}

class RankGathering {
 public:
  explicit RankGathering(const OpenOptions& options) : options_(options) {}

  /// Any thread may call this.
  void add(const Input& file, u64 rank) {
    const TorchFile saved(file);
    Header own;
    std::vector<std::pair<ShardedTensor, RankPart>> parts;
    for (const NamedValue& member : choose_state_dict(saved.root(), rank_of_torch_tensor,
                                                      options_.state_dict, file.path(), own))
      add_if_supported(own, [&] { parts.push_back(read_part(saved, member, file.path(), rank)); });

    const std::lock_guard lock(mutex_);
    for (Finding& finding : own.unreadable)
      unreadable_.try_emplace(finding.location.tensor, finding);
    for (size_t i = 0; i < parts.size(); ++i) {
      auto& [tensor, part] = parts[i];
      Gathered& gathered =
          tensors_.try_emplace(tensor.name, Gathered{tensor, {rank, i}}).first->second;
      if (gathered.tensor != tensor) {
        fail(Code::bad_pickle, {file.path(), tensor.name},
             "the ranks describe {} in different ways; the files may be from different saves",
             quote(tensor.name));
      }
      gathered.first_seen = std::min(gathered.first_seen, {rank, i});
      gathered.parts.push_back(std::move(part));
    }
    if (rank == 0) header_ = {.state_dict = own.state_dict, .skipped = own.skipped};
  }

  Header finish(const std::string& file, u64 ranks) {
    std::vector<Gathered*> ordered;
    for (auto& [name, gathered] : tensors_) {
      if (!unreadable_.contains(name)) ordered.push_back(&gathered);
    }
    std::ranges::sort(ordered, {}, &Gathered::first_seen);
    const auto is_plain = [](const Gathered* each) { return each->tensor.placements.empty(); };
    if (ranks > 1 && std::ranges::all_of(ordered, is_plain)) {
      fail(Code::unsupported, {file},
           "the ranks' files hold no DTensor, so nothing says how their parts fit together; have "
           "the trainer save a full state dict, or a distributed checkpoint");
    }
    for (Gathered* each : ordered) {
      const ShardedTensor& tensor = each->tensor;
      const Location location{file, tensor.name};
      add_if_supported(header_, [&] {
        add_assembled(header_, location, tensor.dtype, tensor.shape,
                      place_parts(tensor, std::move(each->parts), location, header_));
      });
    }
    for (auto& [name, finding] : unreadable_) header_.unreadable.push_back(std::move(finding));
    header_.complete = true;
    return std::move(header_);
  }

 private:
  struct Gathered {
    ShardedTensor tensor;
    std::pair<u64, size_t> first_seen;  ///< So that the order does not depend on threads.
    std::vector<RankPart> parts{};
  };

  const OpenOptions& options_;
  std::mutex mutex_;
  std::map<std::string, Gathered> tensors_;
  std::map<std::string, Finding> unreadable_;
  Header header_;
};

void open_rank_files(const Store& store, const Path& path, const OpenOptions& options,
                     Findings& /*findings*/, ModelFiles& files) {
  const u64 ranks = world_size_in(path.filename().string()).value();
  for (const std::string& name : store.list(folder_of(path))) {
    if (!options.among_others || world_size_in(name).value_or(ranks) == ranks) continue;
    fail(Code::ambiguous_set, {path.string()}, "{} is from another save; pass one of them by name",
         name);
  }
  for (u64 rank = 0; rank < ranks; ++rank) {
    open_needed(store, tidy(folder_of(path) / rank_file_name(ranks, rank)),
                fmt::format("the part of rank {} of {}", rank, ranks), files);
  }
  const Input& first = *files.shards.front().file;
  RankGathering gathering(options);
  for_each_in_parallel(ranks, header_readers(first, options.threads),
                       [&](u64 rank) { gathering.add(*files.shards[rank].file, rank); });
  files.shards.front().header = gathering.finish(first.path(), ranks);
  files.side_folder = "huggingface";
}

}  // namespace

Container rank_files_row() {
  return {.name = "rank files", .find = find_first<is_rank_file>, .open = open_rank_files};
}

}  // namespace unquant
