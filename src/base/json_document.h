// Strict JSON reading with simdjson, for the large documents: headers and indexes.
#pragma once

#include <simdjson.h>

#include <string>

#include "base/finding.h"

namespace unquant {

inline constexpr size_t max_json_depth = 128;

enum class JsonSyntax : u8 {
  strict,
  python,  ///< As people and Python save it: a BOM, Infinity and NaN. Such numbers read as -1.
};

class JsonDocument {
 public:
  /// Throws an `Error` about `file`, with code `malformed`, if `text` does not parse.
  JsonDocument(std::string text, JsonSyntax syntax, std::string file, Code malformed);

  simdjson::dom::element root() const { return root_; }

  /// Reports each key that an object has twice, at any depth. Returns whether there was none.
  bool check_unique_keys(Findings& findings) const;

  /// Whether the containers nest exactly as deep as they may.
  bool reaches_depth_limit() const;

 private:
  std::string file_;
  simdjson::dom::parser parser_;
  simdjson::dom::element root_;
  size_t depth_ = 0;  // Measured only if the document comes near the limit.
};

}  // namespace unquant
