#include "container/container.h"

#include <algorithm>

#include "base/text.h"
#include "base/threads.h"
#include "container/gguf.h"
#include "container/safetensors.h"
#include "container/training.h"

namespace unquant {

Shape StoredTensor::value_shape() const {
  return blocks ? with_last_axes(shape, 1, {shape.back() / blocks->bytes * blocks->values}) : shape;
}

std::string StoredTensor::type_text() const {
  return fmt::format("{} {}", type_name(), shape_text(value_shape()));
}

std::span<const Container> containers() {
  static const std::vector<Container> table{safetensors_row(), gguf_row(),       torch_save_row(),
                                            dcp_row(),         rank_files_row(), deepspeed_row()};
  return table;
}

const Container& safetensors_container() { return containers().front(); }

std::string container_names() {
  std::vector<std::string> names;
  for (const Container& container : containers()) names.emplace_back(container.name);
  return join(std::span(names).first(names.size() - 1)) + " and " + names.back();
}

const Container* container_named(std::string_view name) {
  const std::string lower = lowercase(name);
  for (const Container& container : containers()) {
    const auto ends_name = [&](std::string_view extension) { return lower.ends_with(extension); };
    if (std::ranges::any_of(container.extensions, ends_name)) return &container;
  }
  return nullptr;
}

const Container& container_of(const Input& file) {
  const Container* named = container_named(file.path());
  if (named == &safetensors_container()) return *named;
  const std::string start = file.read_start(signature_bytes);
  for (const Container& container : containers()) {
    if (container.starts_like && container.starts_like(start)) return container;
  }
  const std::string name = Path(file.path()).filename().string();
  for (const Container& container : containers()) {
    if (container.read_header && container.find && container.find({&name, 1})) return container;
  }
  return named ? *named : safetensors_container();
}

const Container& container_of(const Store& store, const Path& path) {
  const std::string name = path.filename().string();
  for (const Container& container : containers()) {
    if (container.open && container.find && container.find({&name, 1})) return container;
  }
  return container_of(*store.open(path, Store::Content::other));
}

void report_unreadable(const Error& error, Findings& findings) {
  rethrow_if_fatal(error);
  Finding finding = error.finding();
  finding.fatal = true;
  findings.add(std::move(finding));
}

bool stays_inside(std::string_view relative_path) {
  const Path path(relative_path);
  return !relative_path.empty() && relative_path.find('\0') == std::string_view::npos &&
         path.is_relative() && std::find(path.begin(), path.end(), "..") == path.end();
}

const Input& open_needed(const Store& store, const Path& path, std::string_view what,
                         ModelFiles& files) {
  check_interrupt();
  if (!store.is_file(path)) {
    fail(Code::missing_shard, {path.string()},
         "this file, with {}, is missing; copy it from the machine that saved it", what);
  }
  files.shards.push_back({store.open(path, Store::Content::weights), {.complete = true}});
  return *files.shards.back().file;
}

u64 header_readers(const Input& file, u64 threads) {
  constexpr u64 most_local_readers = 4;  // A parsed header takes several times its size.
  return is_far(file.medium()) ? far_readers : std::min(threads, most_local_readers);
}

}  // namespace unquant
