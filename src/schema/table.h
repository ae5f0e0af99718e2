// The table that tools/schemas writes from transformers' source. docs/schemas.md describes its
// rows.
#pragma once

#include <string_view>

#include "base/json.h"

namespace unquant {

/// The text of data/schemas.txt: a sorted line `KIND NAME JSON` for each row.
extern const std::string_view schema_table;

/// Null if there is no such row. A row is parsed when it is first asked for, and then kept.
const Json& schema_row(std::string_view kind, std::string_view name);

/// The release of transformers or of diffusers that the table describes.
std::string_view schema_version(std::string_view library);

/// Whether a config of this type that does not say so ties the head to the embedding.
bool is_tied_by_default(std::string_view model_type);

/// Whether the top level of a config ties them, by what it says or else by its type's default.
bool ties_head(const Json& config);

/// The class that an auto class, such as AutoModelForCausalLM, builds for a type; else empty.
std::string_view model_class_for(std::string_view auto_class, std::string_view model_type);

}  // namespace unquant
