#include "container/container.h"

#include <algorithm>

#include "base/text.h"
#include "container/gguf.h"
#include "container/safetensors.h"

namespace unquant {

Shape StoredTensor::value_shape() const {
  return blocks ? with_last_axes(shape, 1, {shape.back() / blocks->bytes * blocks->values}) : shape;
}

std::string StoredTensor::type_text() const {
  return fmt::format("{} {}", type_name(), shape_text(value_shape()));
}

std::span<const Container> containers() {
  static const std::vector<Container> table{safetensors_row(), gguf_row()};
  return table;
}

const Container& safetensors_container() { return containers().front(); }

std::string container_names(bool only_self_contained) {
  std::vector<std::string> names;
  for (const Container& container : containers()) {
    if (container.is_self_contained || !only_self_contained) names.emplace_back(container.name);
  }
  return join(names, " and ");
}

const Container* container_named(std::string_view name) {
  const std::string lower = lowercase(name);
  for (const Container& container : containers()) {
    const auto ends_name = [&](std::string_view extension) { return lower.ends_with(extension); };
    if (std::ranges::any_of(container.extensions, ends_name)) return &container;
  }
  return nullptr;
}

const Container& container_of(const Store& store, const Path& path) {
  const Container* named = container_named(path.native());
  if (named == &safetensors_container()) return *named;
  const auto file = store.open(path, Store::Content::other);
  const std::string start = file->read_text(0, std::min<u64>(file->size(), 9));
  for (const Container& container : containers()) {
    if (container.starts_like(start)) return container;
  }
  return named ? *named : safetensors_container();
}

}  // namespace unquant
