#pragma once

#include <string_view>

namespace unquant {

/// A hash of the library's source. Unlike the version it changes with every edit, and unlike a hash
/// of the program it is the same for every compiler and processor. tools/build-id writes it.
std::string_view build_id();

}  // namespace unquant
