#include "destination/guards.h"

#include <algorithm>

#include "core/text.h"

namespace unquant {
namespace {

void refuse_unless_folder(const Path& path) {
  if (!path.has_filename() || !name_exists(path) || is_folder(path)) return;
  fail(Code::dest_in_the_way, {path.string()}, "{}",
       find_file(path) ? "it is not a folder; a single file as DEST must end in .safetensors"
                       : "it is a link that leads nowhere");
}

}  // namespace

void refuse_bad_destination(const Path& source, const Path& destination) {
  const auto from = find_file(source);
  // Resolved by spelling where it does not exist yet: "in/new/.." will turn out to be "in".
  const auto to =
      find_file(std::filesystem::weakly_canonical(std::filesystem::absolute(destination)));
  if (from && to && from->same_inode(*to)) {
    fail(Code::dest_is_source, {destination.string()},
         "DEST is the source itself, which is never modified; choose another");
  }
  // An earlier output under such a name can still be continued or replaced.
  if (!to && lowercase(destination.string()).ends_with(".gguf")) {
    fail(Code::usage, {destination.string()},
         "unquant writes only safetensors, not GGUF; give a folder, or a name that ends in "
         ".safetensors");
  }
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

void refuse_irreplaceable(const Plan& plan, std::span<const ExistingFile> existing,
                          const Checkpoint& source) {
  std::map<std::pair<u64, u64>, const Path*> inputs;
  if (!existing.empty()) {
    for (const Path& path : source.inputs) {
      if (const auto file = source.store->find(path))
        inputs.emplace(std::pair(file->device, file->inode), &path);
    }
  }
  for (const auto& [name, file] : existing) {
    if (!file) continue;
    const Location location{(plan.folder / name).string()};
    if (const auto input = inputs.find({file->device, file->inode}); input != inputs.end()) {
      fail(Code::dest_is_source, location,
           "it would be replaced, but it is the input {}; choose another DEST",
           input->second->string());
    }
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
       "it already has {}, and is not what this command would write; --overwrite replaces just "
       "those",
       first_few(names));
}

}  // namespace unquant
