// The values that a schema's formulas compute with, and Python's operations on them.
//
// Any value may be unknown, and so is the result of anything that Python would raise an error for.
#pragma once

#include <bitset>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/integers.h"
#include "base/json.h"

namespace unquant {

/// One value of a config, which a message can name as the cause of a size.
struct Setting {
  const Json* level;  ///< The object that has the key, or could have had it.
  std::string key;
  std::string text;  ///< "hidden_size is 64"
};

/// The settings that a value came from, by their places in a list. Any beyond these go unnamed.
using Causes = std::bitset<128>;

struct Dict;
struct ConfigObject;

struct Value {
  /// The table spells each kind with its letter.
  enum class Kind : char {
    unknown = '?',
    absent = 'a',  ///< What a lookup gives if there is no such key or attribute.
    null = 'n',
    boolean = 'b',
    integer = 'i',
    real = 'f',
    text = 's',
    list = 'l',
    dict = 'd',
    config = 'c',
  };

  Kind kind = Kind::unknown;
  std::variant<double, std::string_view, std::span<const Value>, const Dict*, ConfigObject*> data{};
  Causes causes{};

  static Value of(bool truth) { return {Kind::boolean, truth ? 1.0 : 0.0}; }
  /// Unknown if a double does not hold it exactly.
  static Value integer(double number);

  bool is(Kind wanted) const { return kind == wanted; }
  bool is_known() const { return !is(Kind::unknown) && !is(Kind::absent); }

  // Each of these is empty for a value of another kind.
  std::optional<double> number() const;
  std::optional<i64> whole() const;
  std::string_view text() const;
  std::span<const Value> items() const;
  const Dict* dict() const;
  ConfigObject* config() const;

  std::optional<bool> truth() const;
};

/// A JSON object, if there is one, with `changes` in place of its own members.
struct Dict {
  const Json* json = nullptr;
  std::map<std::string, Value, std::less<>> changes{};
};

std::optional<bool> are_equal(const Value& a, const Value& b);

/// Owns what values point to, and bounds the work that a config can cause.
class Values {
 public:
  explicit Values(u64 most_steps) : steps_left_(most_steps) {}

  /// False once the work is past its bound. Everything is unknown from then on.
  bool spend(u64 steps);

  Value text(std::string text);
  Value list(std::vector<Value> items);
  Value dict(Dict dict);

  /// `json` must outlive the values.
  Value from(const Json& json);

  /// The value, with the note that it is that of `key` in `level`.
  Value as_setting(Value value, const Json* level, std::string_view key, bool is_default);
  std::span<const Setting> settings() const { return settings_; }

  Value item(const Value& owner, const Value& key);
  Value with_item(const Value& owner, const Value& key, const Value& value);

  /// An operation that needs all of its arguments, such as "//" or "len".
  Value apply(std::string_view operation, std::span<const Value> arguments);

 private:
  Value compute(std::string_view operation, const Value& a);
  Value compute(std::string_view operation, const Value& a, const Value& b);
  Value reduce(std::string_view operation, std::span<const Value> items);
  Value search(std::string_view operation, const Value& sequence, const Value& wanted);
  Value slice(const Value& owner, std::span<const Value> bounds);
  Value repeat(const Value& sequence, i64 times);

  /// What a loop over the value gives: items, characters or keys.
  std::optional<std::span<const Value>> elements(const Value& value);

  u64 steps_left_;
  std::deque<std::string> texts_;
  std::deque<std::vector<Value>> lists_;
  std::deque<Dict> dicts_;
  std::map<const Json*, Value> arrays_;
  std::vector<Setting> settings_;
};

}  // namespace unquant
