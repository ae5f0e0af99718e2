// Evaluating the table's formulas for one config.json.
//
// A formula is a JSON scalar, or a list of an operation and its arguments. This is a key's width:
//
//   ["*", [".", "num_key_value_heads"], [".", "head_dim"]]
#pragma once

#include "schema/values.h"

namespace unquant {

struct ConfigObject;

/// What the formulas of one row are evaluated in.
struct RowScope {
  const Json* row = nullptr;
  ConfigObject* config = nullptr;
  std::map<u64, Value> shared{};   ///< The row's shared formulas that have been evaluated.
  std::map<u64, Value> indexes{};  ///< The variables of the loops that are running.
};

/// A config as its class has built it, with defaults, old keys and derived values settled.
struct ConfigObject {
  RowScope scope;  ///< The scope of its class's row.
  Value file;
  std::map<std::string, Value, std::less<>> changes{};  ///< What a model has set on its copy.
  std::map<std::string_view, Value> computed{};

  std::string_view model_type() const { return (*scope.row)["type"].string(); }
};

class Evaluator {
 public:
  explicit Evaluator(u64 most_steps) : values(most_steps) {}

  /// `name` is that of a config class, or a `model_type`. Unknown if the table has neither.
  Value new_config(std::string_view name, const Value& file);

  Value evaluate(const Json& formula, RowScope& scope);
  Value attribute(const Value& owner, std::string_view name);

  /// Calls `turn` with the variable `index` set to each number below `count`. Returns false if the
  /// count is unknown, or the work too much.
  bool repeat(const Json& index, const Value& count, RowScope& scope,
              const std::function<void()>& turn);

  Values values;

 private:
  using Arguments = std::span<const Json>;

  Value operate(std::string_view operation, Arguments arguments, RowScope& scope);
  Value choose(Arguments arguments, RowScope& scope);
  Value collect(Arguments arguments, RowScope& scope);
  Value at_turn(const Json& index, const Value& turn, const Json& formula, RowScope& scope);
  Value shared(const Json& place, bool is_constant, RowScope& scope);
  Value given(ConfigObject& config, std::string_view name);
  Value with(const Value& owner, const Value& key, const Value& value);
  Value layer_config(const Value& config, Value layer);

  std::deque<ConfigObject> configs_;
  int depth_ = 0;
};

}  // namespace unquant
