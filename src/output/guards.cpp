#include "output/guards.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "checkpoint/file_names.h"

namespace unquant {
namespace {

void refuse_unless_folder(const Path& path) {
  if (!path.has_filename() || !name_exists(path) || is_folder(path)) return;
  fail(Code::dest_in_the_way, {path.string()}, "{}",
       find_file(path) ? "it is not a folder; a single file as DEST must end in .safetensors"
                       : "it is a link that leads nowhere");
}

/// Loaders apply an adapter that they find in a model's folder, and no flag makes that right.
void refuse_adapter_beside_output(const Plan& plan) {
  const bool writes_model = std::ranges::any_of(plan.files, [](const PlannedFile& file) {
    const auto name = parse_weights_name(file.name.string());
    return name && name->stem == "model";
  });
  const Path config = plan.folder / adapter_config_name;
  if (!writes_model ||
      std::ranges::count(plan.files, adapter_config_name, &PlannedFile::name) > 0 ||
      !name_exists(config))
    return;
  fail(Code::dest_in_the_way, {config.string()},
       "loaders would apply this adapter on top of the new weights; move it away, or choose "
       "another DEST");
}

/// A mount may keep only the seconds or the milliseconds of a time.
bool are_same_time(i64 a, i64 b) {
  return std::ranges::any_of(std::array<i64, 4>{1, 1'000, 1'000'000, 1'000'000'000}, [&](i64 unit) {
    return (a % unit == 0 || b % unit == 0) && a / unit == b / unit;
  });
}

/// Through a mount, a file has another device, inode and path. It cannot be told from a copy that
/// has kept its time, so such a copy is spared too.
void refuse_if_seen_through_mount(const Path& path, const FileInfo& file, const Shard& shard) {
  const Input& input = *shard.file;
  if (!file.is_file() || file.device == input.info().device || file.size != input.size() ||
      !are_same_time(file.modified_ns, input.info().modified_ns) ||
      !(is_far(input.medium()) || is_far(medium_of(path))))
    return;
  const u64 length = std::min(file.size, shard.header.data_offset + 4 * KiB);
  if (open_input(path, file)->read_text(0, length) != input.read_text(0, length)) return;
  fail(Code::dest_is_source, {path.string()},
       "it would be replaced, but it has the size, time and header of the input {}, and may be "
       "that file seen through a mount; choose another DEST, or delete it if it is only a copy",
       input.path());
}

/// On a mount, a hard link or a second mount point has another resolved path. The inode number may
/// still show it, though alone it proves nothing there.
bool is_same_file(const FileInfo& a, const FileInfo& b) {
  return a.same_inode(b) || (a.device == b.device && a.inode == b.inode && a.size == b.size &&
                             a.modified_ns == b.modified_ns);
}

}  // namespace

void refuse_bad_destination(const Path& source, const Path& destination) {
  const auto from = find_file(source);
  // Resolved by spelling where it does not exist yet: "in/new/.." will turn out to be "in".
  const auto to =
      find_file(std::filesystem::weakly_canonical(std::filesystem::absolute(destination)));
  if (from && to && is_same_file(*from, *to)) {
    fail(Code::dest_is_source, {destination.string()},
         "DEST is the source itself, which is never modified; choose another");
  }
  if (destination == "-") {
    fail(Code::usage, {},
         "DEST cannot be standard output, since shards are not written in order; give a folder or "
         "a file, such as ./-");
  }
}

void refuse_other_container(const Path& destination) {
  // An earlier output under such a name can still be continued or replaced.
  const Container* promised = container_named(destination.native());
  if (!promised || promised == &safetensors_container() || find_file(destination)) return;
  fail(Code::usage, {destination.string()},
       "this writes only safetensors, not {}; give a folder, or a name that ends in .safetensors{}",
       promised->name,
       promised->is_self_contained
           ? fmt::format(", or use 'unquant quantize' with --like and a {} file of the same model",
                         promised->name)
           : "");
}

void refuse_member_of_source(const Path& destination, const Model& source) {
  if (!source.checkpoint.destination_among_shards) return;
  NameTable dense;
  for (const ModelSet& set : source.sets) {
    for (const OutputTensor& tensor : set.tensors) dense.insert(tensor.name);
  }
  Findings unheard;
  const Shard shard = open_shard(*open_local_store(), destination, unheard);
  for (const StoredTensor& tensor : shard.header.tensors) {
    if (dense.find(tensor.name)) continue;
    fail(Code::dest_is_source, {destination.string()},
         "it lies among the source's shards and holds {}, which would be lost; choose another DEST",
         quote(tensor.name));
  }
}

void refuse_irreplaceable(const Plan& plan, std::span<const ExistingFile> existing) {
  refuse_adapter_beside_output(plan);

  std::multimap<u64, const Shard*> shards_by_size;
  // Each input is filed under its inode and its resolved path, since either can identify it.
  std::multimap<u64, std::pair<FileInfo, const Path*>> inputs;
  for (const Checkpoint* checkpoint : plan.inputs) {
    if (existing.empty()) break;
    for (const Shard* shard : checkpoint->shards())
      shards_by_size.emplace(shard->file->size(), shard);
    for (const Path& path : checkpoint->inputs) {
      const auto file = checkpoint->store->find(path);
      if (!file) continue;
      inputs.insert({file->inode, {*file, &path}});
      if (file->resolved_path != 0) inputs.insert({file->resolved_path, {*file, &path}});
    }
  }
  for (const auto& [name, file] : existing) {
    if (!file) continue;
    const Location location{(plan.folder / name).string()};
    for (const u64 number : {file->inode, file->resolved_path}) {
      if (number == 0) continue;
      for (auto [input, end] = inputs.equal_range(number); input != end; ++input) {
        const auto& [info, path] = input->second;
        if (!is_same_file(info, *file)) continue;
        fail(Code::dest_is_source, location,
             "it would be replaced, but it is the input {}; choose another DEST", path->string());
      }
    }
    for (auto [shard, end] = shards_by_size.equal_range(file->size); shard != end; ++shard)
      refuse_if_seen_through_mount(plan.folder / name, *file, *shard->second);
    if (!file->is_file())
      fail(Code::dest_in_the_way, location, "it is in the way, and only files are ever replaced");
  }

  for (Path folder = plan.folder; folder.has_relative_path(); folder = folder.parent_path())
    refuse_unless_folder(folder);
  for (const Path& folder : plan.subfolders()) {
    refuse_unless_folder(folder);
    const auto found = find_file(folder);
    if (found && found->device != find_file(plan.folder).value_or(*found).device) {
      fail(Code::dest_in_the_way, {folder.string()},
           "it is on another file system than DEST, so files cannot be moved into it in one step");
    }
  }
}

void refuse_existing(const Plan& plan, std::span<const ExistingFile> existing) {
  std::vector<std::string> names;
  names.reserve(existing.size());
  for (const ExistingFile& file : existing) names.push_back(file.name.string());
  fail(Code::dest_in_the_way, {plan.folder.string()},
       "it already has {}, and is not what this command would write; --overwrite replaces or "
       "removes just those",
       first_few(names));
}

void fail_restless(const Plan& plan) {
  fail(Code::io_error, {plan.folder.string()},
       "its files keep changing or vanishing; is another program working in it?");
}

}  // namespace unquant
