#include "safetensors/impostor.h"

#include <algorithm>

#include "core/json_text.h"
#include "core/text.h"

namespace unquant {

std::optional<std::string_view> identify_impostor(std::string_view start) {
  if (start.empty()) return "the file is empty; download it again";
  if (start.find_first_not_of('\0') == std::string_view::npos) {
    return "the file is zero-filled: space was reserved, but the download never arrived";
  }
  if (start.starts_with("GGUF")) return "this is a GGUF file, not safetensors; rename it to .gguf";
  if (start.starts_with("PK\x03\x04")) {
    return "this is a zip archive, as torch.save writes; save it again with safetensors";
  }
  // A header length can start with these two bytes too, but its top half is zero.
  const bool small_number =
      start.size() >= 8 && start.substr(4, 4) == std::string_view("\0\0\0\0", 4);
  const bool framed = start.size() > 2 && start[2] == '\x95';
  if (start.size() > 1 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5 &&
      (!small_number || framed)) {
    return "this is a Python pickle, as torch.save writes; save it again with safetensors";
  }
  if (contains(start.substr(0, 8), std::string_view("\0", 1))) return std::nullopt;

  if (start.starts_with(byte_order_mark)) start.remove_prefix(byte_order_mark.size());
  start.remove_prefix(std::min(start.find_first_not_of(json_space), start.size()));
  if (is_lfs_pointer(start)) {
    return "this is a Git LFS pointer, not the weights; run 'git lfs pull'";
  }
  if (start.starts_with('<')) {
    return "this is an HTML or XML page, not the weights; check the download's URL and login";
  }
  if (start.starts_with('{')) {
    return "this is JSON text, probably a server's error page; check the download's URL and login";
  }
  if (start.size() >= 8 && std::ranges::all_of(start, [](char c) {
        return (c >= ' ' && c <= '~') || json_space.find(c) != std::string_view::npos;
      })) {
    return "this is plain text, perhaps a server's error message; read it, and download again";
  }
  return std::nullopt;
}

}  // namespace unquant
