// Whatever the header check lets through lies inside the file, and survives being written again.
#include "container/safetensors.h"

#include <algorithm>

#include "require.h"
#include "support/memory_store.h"

namespace unquant {
namespace {

using test::MemoryFile;

void check_round_trip(const Header& header, u64 data_bytes) {
  std::vector<HeaderEntry> entries;
  entries.reserve(header.tensors.size());
  for (const auto& t : header.tensors) entries.push_back({t.name, t.dtype, t.shape, t.bytes});
  const MemoryFile file("again.safetensors",
                        encode_header(entries, header.metadata) + std::string(data_bytes, '\1'));

  Findings findings;
  const Header again = read_header(file, findings);
  const auto same = [](const StoredTensor& a, const StoredTensor& b) {
    return a.name == b.name && a.dtype == b.dtype && a.shape == b.shape;
  };
  require(!findings.failed(), "a rewritten header is valid");
  require(std::ranges::equal(header.tensors, again.tensors, same), "tensors survive rewriting");
  require(header.metadata == again.metadata, "metadata survives rewriting");
}

void check_file(std::string bytes) {
  const MemoryFile file("fuzz.safetensors", std::move(bytes));
  Findings findings;
  const Header header = read_header(file, findings);
  for (const StoredTensor& tensor : header.tensors) {
    require(tensor.offset <= file.size() && tensor.bytes <= file.size() - tensor.offset,
            "tensors lie in the file");
    require(tensor.elements() * dtype_bits(tensor.dtype) == tensor.bytes * 8, "sizes agree");
  }
  if (!findings.failed()) check_round_trip(header, file.size() - header.data_offset);
}

/// Mutations hardly ever keep a length prefix right, so the header ends at the last brace.
std::string with_length_prefix(const std::string& text) {
  const u64 length = text.rfind('}') + 1;
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
}

}  // namespace
}  // namespace unquant

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  const std::string text(data, size);
  unquant::check_file(text);
  unquant::check_file(unquant::with_length_prefix(text));
  return 0;
}
