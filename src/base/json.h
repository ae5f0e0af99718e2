// A JSON tree for configs, where any lookup may miss: `config["a"]["b"].count()`.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/codes.h"

namespace unquant {

class Json {
 public:
  using Member = std::pair<std::string, Json>;

  Json() = default;
  explicit Json(double number) : value_(number) {}
  explicit Json(std::string text) : value_(std::move(text)) {}

  /// Reads as Python does, so the last of two equal keys wins. Throws `Error` about `file`.
  static Json parse(std::string text, const std::string& file, Code malformed = Code::bad_config);

  /// Null if there is no such member.
  const Json& operator[](std::string_view key) const;
  bool has(std::string_view key) const { return find(key) != nullptr; }

  /// This value, or `other` if this is null.
  const Json& otherwise(const Json& other) const { return is_null() ? other : *this; }

  bool is_null() const { return std::holds_alternative<std::monostate>(value_); }
  bool is_object() const { return std::holds_alternative<Object>(value_); }
  bool is_array() const { return std::holds_alternative<Array>(value_); }

  /// False for null, false, 0, "", [] and {}, as in Python.
  bool is_set() const;

  std::optional<bool> boolean() const;
  std::optional<double> number() const;
  /// A whole number from 1 to 2^53, also if it was typed in quotes.
  std::optional<u64> count() const;

  // Each of these is empty for a value of another type.
  std::string_view string() const;
  std::span<const Json> items() const;      ///< Not for two threads at once.
  std::span<const Member> members() const;  ///< By key.

  /// Whether it is an array with an object somewhere in it. This does not parse the array.
  bool has_nested_objects() const;

  /// Of a member: how many come before it in the file.
  size_t position() const { return position_; }

  /// Arrays are equal if they are spelled alike.
  bool operator==(const Json& other) const;

  /// For a message: "'abc'", "1.5", "[1,2]". Long values are cut short.
  std::string text() const;

 private:
  friend struct JsonBuilder;

  /// Arrays stay text until they are asked for. Most never are, and a node for each item of a long
  /// one would take twenty times the space.
  struct LazyArray;
  using Array = std::shared_ptr<LazyArray>;
  using Object = std::vector<Member>;

  const Json* find(std::string_view key) const;

  std::variant<std::monostate, bool, double, std::string, Array, Object> value_;
  size_t position_ = 0;
};

}  // namespace unquant
