// PyTorch's distributed checkpoints (DCP), as torch/distributed/checkpoint/filesystem.py writes
// them. `.metadata` is one pickle, with three dicts:
//
//   state_dict_metadata   for each flat name: its `size`, its type, and the boxes of its `chunks`
//   planner_data          for each flat name: the keys that led to it before it was flattened
//   storage_data          for each chunk: a range of a `.distcp` file, which `torch.save` wrote

#include <algorithm>
#include <deque>

#include "base/json.h"
#include "base/text.h"
#include "base/threads.h"
#include "container/state_dict.h"
#include "container/torch_file.h"
#include "container/training.h"

namespace unquant {
namespace {

constexpr u64 max_dcp_metadata_bytes = GiB;
constexpr std::string_view dcp_metadata_name = ".metadata";
constexpr std::string_view trainer_folder = "pytorch_model_fsdp_0";
constexpr const char* sharding_key = "DCP_SHARDING_INFO";

std::optional<size_t> rank_in_dcp(PyValue value) {
  if (value.name() != "TensorStorageMetadata") return std::nullopt;
  return value["size"].items().size();
}

class DcpReader {
 public:
  DcpReader(const Store& store, const Path& folder, const OpenOptions& options, ModelFiles& files)
      : store_(store),
        folder_(folder),
        path_(tidy(folder / dcp_metadata_name).string()),
        options_(options),
        files_(files) {}

  void run() {
    read_metadata();
    // The metadata's pickle, which is large with hundreds of ranks, has been freed by now.
    read_chunks();
    for (Tensor& tensor : tensors_) {
      // An empty tensor has no data to point to.
      if (element_count(tensor.shape) == 0) tensor.pieces = {{metadata_, 0, {0}, {0}, {1}}};
      add_assembled(header_, {path_, tensor.name}, tensor.dtype, tensor.shape,
                    std::move(tensor.pieces));
    }
    header_.complete = true;
    files_.shards.front().header = std::move(header_);
  }

 private:
  struct Tensor {
    std::string name;
    DType dtype;
    Shape shape;
    std::vector<Piece> pieces{};  ///< By origin.
  };
  struct Range {
    const Tensor* tensor;
    Piece* piece;
    u64 length;
  };

  [[noreturn]] void refuse(std::string_view what) const {
    fail(Code::bad_pickle, {path_}, "{}; the checkpoint is damaged", what);
  }

  void read_metadata() {
    if (!store_.is_file(path_) && store_.is_file(folder_ / "__0.metadata")) {
      fail(Code::unsupported, {folder_.string()},
           "each rank has saved its own metadata, such as __0.metadata; save with use_collectives");
    }
    metadata_ = &open_needed(store_, path_, "the list of chunks, which a save writes last", files_);
    if (metadata_->size() > max_dcp_metadata_bytes)
      fail(Code::limit_exceeded, {path_}, "it is over the limit of 1 GiB");
    Pickle pickle(metadata_->read_text(0, metadata_->size()), path_);
    if (!pickle.is_whole()) fail(Code::truncated, {path_}, "it is cut off; copy or save it again");
    if (pickle.root().name() != "Metadata") refuse("it is not the metadata of a checkpoint");

    std::unordered_map<const void*, std::string_view> flat_names;
    const PyValue tree = unflatten(pickle, flat_names);
    std::unordered_map<std::string_view, Tensor*> chosen;
    u64 chunks = 0;
    for (const NamedValue& member :
         choose_state_dict(tree, rank_in_dcp, options_.state_dict, path_, header_)) {
      chunks += member.value["chunks"].items().size();
      if (chunks > metadata_->size()) refuse("it has more chunks than bytes");
      add_if_supported(header_, [&] {
        Tensor& tensor = tensors_.emplace_back(describe(member));
        chosen.emplace(flat_names.at(member.value.identity()), &tensor);
      });
    }
    const auto stored = pickle.root()["storage_data"].items();
    for (size_t i = 0; i + 1 < stored.size(); i += 2) {
      const auto tensor = chosen.find(stored[i]["fqn"].text().substr(0, longest_flat_name));
      if (tensor != chosen.end()) add_range(*tensor->second, stored[i], stored[i + 1]);
    }
  }

  /// The nested dicts that were saved. A flat name cannot be split, since keys hold dots too.
  PyValue unflatten(Pickle& pickle,
                    std::unordered_map<const void*, std::string_view>& flat_names) const {
    std::unordered_map<std::string_view, PyValue> keys_of;
    for (const auto& [name, keys] : named_members(pickle.root()["planner_data"], path_))
      keys_of.emplace(name, keys);

    const PyValue top = pickle.new_dict();
    std::map<std::tuple<const void*, std::string_view, std::optional<i64>>, PyValue> dicts;
    const auto entries = pickle.root()["state_dict_metadata"];
    const auto named = named_members(entries, path_);
    if (2 * named.size() != entries.items().size()) refuse("a tensor has no name");
    for (size_t i = 0; i < named.size(); ++i) {
      const auto& [name, value] = named[i];
      std::span<const PyValue> keys = keys_of[name].items();
      if (keys.empty()) keys = entries.items().subspan(2 * i, 1);
      if (keys.size() > max_rank || !flat_names.emplace(value.identity(), name).second)
        refuse(fmt::format("the entry of {} is malformed", quote(name)));
      PyValue dict = top;
      for (const PyValue& key : keys.first(keys.size() - 1)) {
        const auto [inner, is_new] = dicts.try_emplace(
            {dict.identity(), key.text().substr(0, longest_flat_name), key.integer()});
        if (is_new) Pickle::add_member(dict, key, inner->second = pickle.new_dict());
        dict = inner->second;
      }
      Pickle::add_member(dict, keys.back(), value);
    }
    return top;
  }

  Tensor describe(const NamedValue& member) const {
    const PyValue properties = member.value["properties"].state();
    const PyValue type =
        properties.is(PyValue::Kind::dict) ? properties["dtype"] : properties.item(0);
    const auto dtype = dtype_of_torch(type);
    if (!dtype)
      refuse_torch_tensor({path_, std::string(member.name)}, "has the type " + quote(type.name()));
    Tensor tensor{std::string(member.name), *dtype, box(member.value["size"], member.name)};
    tensor.pieces.reserve(member.value["chunks"].items().size());
    for (const PyValue& chunk : member.value["chunks"].items()) {
      Piece piece{
          nullptr, 0, box(chunk["offsets"], member.name), box(chunk["sizes"], member.name), {}};
      if (element_count(piece.shape) > 0) tensor.pieces.push_back(std::move(piece));
    }
    std::ranges::sort(tensor.pieces, {}, &Piece::origin);
    if (std::ranges::adjacent_find(tensor.pieces, {}, &Piece::origin) != tensor.pieces.end()) {
      fail(Code::overlap, {path_, tensor.name}, "two chunks of {} start at the same place",
           quote(tensor.name));
    }
    return tensor;
  }

  Shape box(PyValue size, std::string_view name) const {
    auto counts = size.counts();
    if (!counts) refuse(fmt::format("a size of {} is malformed", quote(name)));
    return std::move(*counts);
  }

  void add_range(Tensor& tensor, PyValue index, PyValue range) {
    const Shape origin = index["offset"].counts().value_or(Shape());
    const auto piece = std::ranges::lower_bound(tensor.pieces, origin, {}, &Piece::origin);
    if (piece == tensor.pieces.end() || piece->origin != origin) return;
    if (!range["transform_descriptors"].items().empty()) {
      fail(Code::unsupported, {path_},
           "its chunks are compressed by transform_descriptors; save it without extensions");
    }
    const Input& file = open_data(range["relative_path"].text());
    const auto offset = range["offset"].count();
    const auto length = range["length"].count();
    if (!offset || !length || piece->file)
      refuse(fmt::format("a chunk of {} has no place, or two", quote(tensor.name)));
    if (*offset + *length > file.size()) {
      fail(Code::truncated, {file.path()}, "it ends inside a chunk of {}; copy or save it again",
           quote(tensor.name));
    }
    piece->file = &file;
    piece->offset = *offset;
    ranges_.push_back({&tensor, &*piece, *length});
  }

  const Input& open_data(std::string_view name) {
    if (const auto known = data_files_.find(name); known != data_files_.end())
      return *known->second;
    if (!stays_inside(name))
      fail(Code::unsafe_path, {path_}, "the path {} leaves the checkpoint's folder", quote(name));
    if (container_named(name) == &safetensors_container()) {
      fail(Code::unsupported, {path_},
           "its chunks are in safetensors files; move this file away to read those");
    }
    const Input& file = open_needed(store_, tidy(folder_ / name), "a rank's chunks", files_);
    data_files_.emplace(name, &file);
    return file;
  }

  void read_chunks() {
    for (const Tensor& tensor : tensors_) {
      if (std::ranges::all_of(tensor.pieces, &Piece::file)) continue;
      fail(Code::hole, {path_, tensor.name}, "a chunk of {} is in no file", quote(tensor.name));
    }
    // In this order, a file is opened once however many there are.
    std::ranges::sort(ranges_, {}, [](const Range& range) {
      return std::tie(range.piece->file->path(), range.piece->offset);
    });
    header_.summed.resize(ranges_.size());
    for_each_in_parallel(ranges_.size(), header_readers(*metadata_, options_.threads), [&](u64 i) {
      check_interrupt();
      const auto& [tensor, piece, length] = ranges_[i];
      const TorchView view = read_chunk(ranges_[i]);
      if (view.dtype != tensor->dtype || view.piece.shape != piece->shape) {
        fail(Code::bad_pickle, {piece->file->path(), tensor->name},
             "a chunk of {} is {} {}, but {} says {} {}; the files may be from different saves",
             quote(tensor->name), dtype_name(view.dtype), shape_text(view.piece.shape),
             dcp_metadata_name, dtype_name(tensor->dtype), shape_text(piece->shape));
      }
      piece->offset = view.piece.offset;
      piece->strides = view.piece.strides;
      header_.summed[i] = view.storage;
    });
  }

  static TorchView read_chunk(const Range& range) {
    const Input& file = *range.piece->file;
    try {
      const TorchFile saved(file, range.piece->offset, range.length);
      return saved.view(saved.root(), range.tensor->name);
    } catch (const Error& error) {
      rethrow_if_fatal(error);
      if (!safetensors_container().starts_like(file.read_start(signature_bytes))) throw;
      fail(Code::unsupported, {file.path()},
           "it holds safetensors; save the checkpoint in PyTorch's default format");
    }
  }

  static constexpr size_t longest_flat_name = 4 * KiB + 1;

  const Store& store_;
  const Path& folder_;
  const std::string path_;
  const OpenOptions& options_;
  ModelFiles& files_;
  const Input* metadata_ = nullptr;
  std::map<std::string, const Input*, std::less<>> data_files_;
  std::deque<Tensor> tensors_;
  std::vector<Range> ranges_;
  Header header_;
};

bool is_dcp_name(std::string_view name) {
  return is_one_of(name, {dcp_metadata_name, trainer_folder}) || name.ends_with(".distcp");
}

void open_dcp(const Store& store, const Path& path, const OpenOptions& options,
              Findings& /*findings*/, ModelFiles& files) {
  DcpReader(store, store.is_folder(path) ? path : folder_of(path), options, files).run();
}

}  // namespace

Container dcp_row() { return {.name = "DCP", .find = find_first<is_dcp_name>, .open = open_dcp}; }

bool holds_pieces(const Shard& shard) { return shard.header.metadata.contains(sharding_key); }

void join_safetensors_pieces(std::span<Shard> shards) {
  struct Whole {
    const StoredTensor* first;
    Shape shape;
    std::vector<Piece> pieces{};
  };
  std::vector<Whole> wholes;
  std::unordered_map<std::string_view, size_t> places;
  for (const Shard& shard : shards) {
    const auto text = shard.header.metadata.find(sharding_key);
    const Json sharding = Json::parse(holds_pieces(shard) ? text->second : "{}", shard.file->path(),
                                      Code::bad_metadata);
    for (const StoredTensor& part : shard.header.tensors) {
      const auto [place, is_new] = places.emplace(part.name, wholes.size());
      if (is_new) wholes.push_back({&part, Shape(part.rank())});
      Whole& whole = wholes[place->second];
      Shape origin;
      for (const Json& index : sharding[part.name]["saved_offsets"].items()) {
        if (index.number() == 0 || index.count()) origin.push_back(index.count().value_or(0));
      }
      if (origin.size() != part.rank() || part.rank() != whole.shape.size() ||
          part.dtype != whole.first->dtype || dtype_bits(part.dtype) < 8) {
        fail(Code::bad_metadata, part.location(),
             "{} does not say where this piece of {} belongs, or the pieces are not alike",
             sharding_key, quote(part.name));
      }
      for (size_t axis = 0; axis < part.rank(); ++axis)
        whole.shape[axis] = std::max(whole.shape[axis], origin[axis] + part.shape[axis]);
      whole.pieces.push_back(
          {part.file, part.offset, std::move(origin), part.shape, row_major_strides(part.shape)});
    }
  }

  Header joined{.metadata = shards.front().header.metadata, .complete = true};
  std::erase_if(joined.metadata, [](const auto& entry) { return entry.first.starts_with("DCP_"); });
  for (Whole& whole : wholes) {
    add_assembled(joined, whole.first->location(), whole.first->dtype, whole.shape,
                  std::move(whole.pieces));
  }
  for (Shard& shard : shards) shard.header = {.complete = true};
  shards.front().header = std::move(joined);
}

}  // namespace unquant
