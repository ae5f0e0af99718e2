// A JSON tree for configs, where any lookup may miss: `config["a"]["b"].count()`.
//
// Each value remembers the text that it was read from. An edit gives that text back with only the
// edited bytes changed, so a file keeps the order, spacing and numbers that its author gave it.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/codes.h"

namespace unquant {

// The tokens of JSON text, for the jobs that need their positions.

inline constexpr std::string_view json_space = " \t\r\n";
inline constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";

/// `text` without the byte order mark that it may start with.
constexpr std::string_view without_mark(std::string_view text) {
  return text.substr(text.starts_with(byte_order_mark) ? byte_order_mark.size() : 0);
}

constexpr bool is_json_space(char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; }

/// Where the token at `begin` ends: a string, a bare word or number, or any other one character.
size_t json_token_end(std::string_view text, size_t begin);

/// The offset of the first token that cannot stand where it does, or the end of `text` if all can.
/// simdjson says what is wrong with a document, but not where.
size_t find_json_fault(std::string_view text,
                       const std::function<bool(std::string_view)>& is_valid_scalar);

class Json {
 public:
  using Member = std::pair<std::string, Json>;

  Json() = default;
  explicit Json(double number) : value_(number) {}
  explicit Json(std::string text) : value_(std::move(text)) {}

  /// Reads as Python does, so the last of two equal keys wins. Throws `Error` about `file`.
  static Json parse(std::string text, const std::string& file, Code malformed = Code::bad_config);

  /// Parses the arrays too at once, so that any number of threads may read the result. It is for
  /// text that this program has made.
  static Json parse_whole(std::string text);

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
  std::span<const Json> items() const;      ///< Parses on first use, so not thread-safe.
  std::span<const Member> members() const;  ///< By key.

  /// Whether it is an array that may have an object with members in it. This does not parse it.
  bool has_nested_objects() const;

  /// The members in the order of the file. A key that is there twice comes twice.
  std::vector<const Member*> members_in_order() const;

  /// Whether this comes before another value of the same file.
  bool precedes(const Json& other) const { return source_.data() < other.source_.data(); }

  /// Spacing, the order of members and the spelling of numbers and strings do not count.
  bool operator==(const Json& other) const;

  /// For a message: "'abc'", "1.5", "[1,2]". Long values are cut short.
  std::string text() const;

  /// As the file spells it. The top value has the space around it too, but no byte order mark.
  std::string_view source() const { return source_; }
  /// The same on one line.
  std::string on_one_line() const;
  /// Of a member: all from the comma or brace before it to its value, such as `\n  "key": `.
  std::string_view lead() const { return {source_.data() - lead_length_, lead_length_}; }

  /// Gives the new text of a member or an item, or nothing to remove it. An item's key is empty.
  using Edit = std::function<std::optional<std::string>(std::string_view key, const Json& value)>;

  /// The text of an object or an array once `edit` has seen all that is in it, in order. `added`
  /// is the text of further members, with a comma between each two.
  std::string edited(const Edit& edit, std::string_view added = {}) const;

  /// The text of an object with the member `key` set to the JSON text `value`.
  std::string with(std::string_view key, std::string_view value) const;

 private:
  friend class JsonBuilder;

  /// The items of an array are parsed when they are first asked for. Most never are, and a node for
  /// each item of a long one would take twenty times the space of its text.
  using Array = std::shared_ptr<std::optional<std::vector<Json>>>;

  struct Object {
    std::vector<Member> members;  ///< The `counted` ones by key, then overridden duplicates.
    size_t counted = 0;
  };

  const Json* find(std::string_view key) const;

  std::variant<std::monostate, bool, double, std::string, Array, Object> value_;
  std::shared_ptr<const std::string> file_;
  std::string_view source_;
  size_t lead_length_ = 0;
};

}  // namespace unquant
