#pragma once

#include <concepts>
#include <span>
#include <string>
#include <string_view>

#include "base/integers.h"

namespace unquant {

/// Builds JSON text in order. Containers take a function that writes their contents.
class JsonWriter {
 public:
  enum class Style : u8 { compact, indented };

  explicit JsonWriter(Style style = Style::compact) : style_(style) {}

  JsonWriter& key(std::string_view name);

  void value(std::string_view text);  ///< Malformed UTF-8 becomes U+FFFD.
  void value(double number);          ///< Null unless finite.
  void value(std::same_as<bool> auto flag) { literal(flag ? "true" : "false"); }
  void value(std::unsigned_integral auto number) requires(sizeof(number) > 1) {
    literal(std::to_string(number));
  }
  void value(std::span<const u64> numbers);
  void value(std::span<const std::string> texts);

  void field(std::string_view name, const auto& content) { key(name).value(content); }

  void object(const auto& write_members) {
    open('{');
    write_members();
    close('}');
  }

  void array(const auto& write_items) {
    open('[');
    write_items();
    close(']');
  }

  /// An array with one object for each of `items`.
  void objects(const auto& items, const auto& write_members) {
    array([&] {
      for (const auto& item : items) object([&] { write_members(item); });
    });
  }

  std::string take() { return std::move(text_); }

 private:
  void literal(std::string_view text);
  void open(char bracket);
  void close(char bracket);
  void new_line();

  Style style_;
  std::string text_;
  size_t depth_ = 0;
  bool container_empty_ = true;
  bool after_key_ = false;
};

}  // namespace unquant
