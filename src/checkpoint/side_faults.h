// Damage to the files beside a model's weights that can be seen without running a tokenizer.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace unquant {

/// Whether a file that starts so is what a server sent in place of it.
bool is_error_page(std::string_view start);

/// The modules beside a Python file that it imports.
std::vector<std::string_view> relative_imports(std::string_view code);

/// Says which of a Jinja template's tags is not Jinja's, or not closed as it should be, if any.
std::optional<std::string> find_template_fault(std::string_view text);

}  // namespace unquant
