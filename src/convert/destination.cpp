#include "convert/destination.h"

#include <algorithm>

#include "checkpoint/file_names.h"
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

std::vector<Obstacle> find_obstacles(const Plan& plan) {
  std::set<Path> names;
  for (const PlannedFile& file : plan.files) {
    if (name_exists(plan.folder / file.name)) names.insert(file.name);
  }
  for (const Stem& stem : plan.stems) {
    for (const std::string& name : list_folder(plan.folder / stem.folder)) {
      const auto parts = parse_weights_name(name);
      if (parts && parts->stem == stem.stem && parts->variant == stem.variant)
        names.insert(stem.folder / name);
    }
  }

  std::vector<Obstacle> obstacles;
  obstacles.reserve(names.size());
  for (const Path& name : names) obstacles.push_back({name, find_file(plan.folder / name)});
  std::ranges::stable_sort(obstacles, {}, [](const Obstacle& obstacle) {
    const std::string name = obstacle.name.filename().string();
    if (is_pipeline_file(name)) return 0;
    if (is_config_file(name)) return 1;
    const auto parts = parse_weights_name(name);
    return parts ? (parts->is_index ? 2 : 3) : 4;
  });
  return obstacles;
}

bool looks_finished(const Plan& plan, const std::vector<Obstacle>& obstacles) {
  std::map<Path, u64> planned;
  for (const PlannedFile& file : plan.files) planned.emplace(file.name, file.size);
  return obstacles.size() == planned.size() &&
         std::ranges::all_of(obstacles, [&](const Obstacle& obstacle) {
           const auto size = planned.find(obstacle.name);
           return size != planned.end() && obstacle.file && obstacle.file->is_file() &&
                  obstacle.file->size == size->second;
         });
}

void refuse_same_path(const Path& source, const Path& destination) {
  const auto from = find_file(source);
  // "in/new/.." is `in` as soon as `new` has been made.
  const auto to =
      find_file(std::filesystem::weakly_canonical(std::filesystem::absolute(destination)));
  if (from && to && from->same_inode(*to)) {
    fail(Code::dest_is_source, {destination.string()},
         "DEST is the source itself, which is never modified; choose another");
  }
}

void refuse_member_of_source(const Path& destination, const Model& source) {
  if (!source.checkpoint.destination_among_shards) return;
  NameTable dense;
  for (const ModelSet& set : source.sets) {
    for (const DenseTensor& tensor : set.tensors) dense.insert(tensor.name);
  }
  Findings unheard;
  const Shard existing = open_shard(destination, IoMethod::read, unheard);
  for (const StoredTensor& tensor : existing.header.tensors) {
    if (dense.find(tensor.name)) continue;
    fail(Code::dest_is_source, {destination.string()},
         "it lies among the source's shards and holds {}, which would be lost; choose another DEST",
         quote(tensor.name));
  }
}

void refuse_irreplaceable(const Plan& plan, const std::vector<Obstacle>& obstacles,
                          const Checkpoint& source) {
  std::map<std::pair<u64, u64>, const Path*> inputs;
  if (!obstacles.empty()) {
    for (const Path& path : source.inputs) {
      if (const auto file = find_file(path))
        inputs.emplace(std::pair(file->device, file->inode), &path);
    }
  }
  for (const auto& [name, file] : obstacles) {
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

  std::set<Path> subfolders;
  for (const PlannedFile& file : plan.files) {
    for (Path folder = file.name.parent_path(); !folder.empty(); folder = folder.parent_path())
      subfolders.insert(plan.folder / folder);
  }
  for (Path folder = plan.folder; folder.has_relative_path(); folder = folder.parent_path())
    refuse_unless_folder(folder);
  for (const Path& folder : subfolders) {
    refuse_unless_folder(folder);
    const auto found = find_file(folder);
    if (found && found->device != find_file(plan.folder).value_or(*found).device) {
      fail(Code::dest_in_the_way, {folder.string()},
           "it is on another file system than DEST, so files cannot be moved into it in one step");
    }
  }
}

void refuse_obstacles(const Plan& plan, const std::vector<Obstacle>& obstacles) {
  std::vector<std::string> names;
  names.reserve(obstacles.size());
  for (const Obstacle& obstacle : obstacles) names.push_back(obstacle.name.string());
  fail(Code::dest_in_the_way, {plan.folder.string()},
       "it already has {}, and is not what this command would write; --overwrite replaces just "
       "those",
       first_few(names));
}

}  // namespace unquant
