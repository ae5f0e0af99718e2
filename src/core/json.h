// A JSON tree for configs, where any lookup may miss: `config["a"]["b"].count()`.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/codes.h"

namespace unquant {

class Json {
 public:
  using Array = std::vector<Json>;
  using Object = std::map<std::string, Json, std::less<>>;
  using Value = std::variant<std::monostate, bool, double, std::string, Array, Object>;

  Json() = default;
  template <class T>
  static Json of(T value) {
    Json json;
    json.value_.emplace<T>(std::move(value));
    return json;
  }

  /// Reads as Python does, so the last of two equal keys wins. Throws `Error` about `file`.
  static Json parse(std::string text, const std::string& file, Code malformed = Code::bad_config);

  /// Null if there is no such member.
  const Json& operator[](std::string_view key) const;
  bool has(std::string_view key) const { return members().contains(key); }

  /// This value, or `other` if this is null.
  const Json& otherwise(const Json& other) const { return is_null() ? other : *this; }

  bool is_null() const { return std::holds_alternative<std::monostate>(value_); }
  bool is_object() const { return std::holds_alternative<Object>(value_); }

  std::optional<bool> boolean() const;
  std::optional<double> number() const;
  /// A whole number from 1 to 2^53.
  std::optional<u64> count() const;

  // Each of these is empty for a value of another type.
  std::string_view string() const;
  std::span<const Json> items() const;
  const Object& members() const;

 private:
  Value value_;
};

}  // namespace unquant
