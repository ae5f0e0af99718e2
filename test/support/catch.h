// Catch2, whether it is version 2.13 or 3. Tests keep to what both have.
#pragma once

// IWYU pragma: begin_exports
#if __has_include(<catch2/catch_test_macros.hpp>)
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#else
#include <catch2/catch.hpp>
#endif
// IWYU pragma: end_exports

#include <string>

/// A matcher for strings that contain `part`, which the two versions name differently.
inline auto has_substring(const std::string& part) {
#if __has_include(<catch2/catch_test_macros.hpp>)
  return Catch::Matchers::ContainsSubstring(part);
#else
  return Catch::Matchers::Contains(part);
#endif
}
