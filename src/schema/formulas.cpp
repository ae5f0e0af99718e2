#include "schema/formulas.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "schema/table.h"

namespace unquant {
namespace {

/// A property that is defined through itself would recurse for ever.
constexpr int deepest_formula = 200;

u64 place_in(const Json& number) { return static_cast<u64>(number.number().value_or(0)); }

Value name_value(std::string_view name) { return {Value::Kind::text, name}; }

}  // namespace

Value Evaluator::new_config(std::string_view name, const Value& file) {
  const Json& type = schema_row("type", name);
  const Json& row = schema_row("config", type.is_null() ? name : type["config"].string());
  if (row.is_null() || !file.dict() || !values.spend(1)) return {};
  ConfigObject& config = configs_.emplace_back(ConfigObject{{&row, nullptr}, file});
  config.scope.config = &config;
  return {Value::Kind::config, &config};
}

Value Evaluator::evaluate(const Json& formula, RowScope& scope) {
  const Arguments parts = formula.items();
  if (parts.empty()) return values.from(formula);
  if (depth_ == deepest_formula || !values.spend(1)) return {};
  ++depth_;
  const Value result = operate(parts.front().string(), parts.subspan(1), scope);
  --depth_;
  return result;
}

Value Evaluator::operate(std::string_view operation, Arguments arguments, RowScope& scope) {
  using enum Value::Kind;
  const auto argument = [&](size_t i) { return evaluate(arguments[i], scope); };
  const Value self{config, scope.config};

  if (operation == "once" || operation == "again")
    return shared(arguments[0], operation == "once", scope);
  if (operation == ".") {
    const Value name = argument(0);
    return name.is(text) ? attribute(arguments.size() > 1 ? argument(1) : self, name.text())
                         : Value();
  }
  if (operation == "if") return choose(arguments, scope);
  if (operation == "for") return collect(arguments, scope);
  if (operation == "at") return at_turn(arguments[0], argument(1), arguments[2], scope);
  if (operation == "carried") {
    const auto turn = argument(0).whole();
    if (turn <= 0) return turn ? argument(1) : Value();
    return at_turn(arguments[0], Value::integer(static_cast<double>(*turn - 1)), arguments[2],
                   scope);
  }
  if (operation == "index") return scope.indexes[place_in(arguments[0])];
  if (operation == "given") return given(*scope.config, arguments[0].string());
  if (operation == "config") return self;
  if (operation == "file") return scope.config->file;
  if (operation == "absent") return {absent};
  if (operation == "activations") return values.from(schema_row("about", "table")["activations"]);
  if (operation == "else") {
    const Value first = argument(0);
    return first.is(absent) ? argument(1) : first;
  }
  if (operation == "is") {
    const Value value = argument(0);
    if (value.is(unknown)) return {};
    return Value::of(arguments[1].string().find(static_cast<char>(value.kind)) !=
                     std::string::npos);
  }

  std::vector<Value> all;
  all.reserve(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) all.push_back(argument(i));
  if (operation == "list") return values.list(std::move(all));
  if (operation == "new") return new_config(all[0].text(), all[1]);
  if (operation == "layer") return layer_config(all[0], all[1]);
  if (operation != "with") return values.apply(operation, all);
  for (size_t i = 1; i + 1 < all.size(); i += 2) all[0] = with(all[0], all[i], all[i + 1]);
  return all[0];
}

Value Evaluator::shared(const Json& place, bool is_constant, RowScope& scope) {
  const u64 number = place_in(place);
  if (const auto known = scope.shared.find(number); known != scope.shared.end())
    return known->second;
  const Value value = evaluate((*scope.row)["shared"].items()[number], scope);
  if (is_constant) scope.shared.emplace(number, value);
  return value;
}

/// An unknown condition gives a result only if both branches agree.
Value Evaluator::choose(Arguments arguments, RowScope& scope) {
  const Value condition = evaluate(arguments[0], scope);
  if (const auto holds = condition.truth()) {
    Value chosen = evaluate(arguments[*holds ? 1 : 2], scope);
    if (chosen.is(Value::Kind::boolean)) chosen.causes |= condition.causes;
    return chosen;
  }
  const Value yes = evaluate(arguments[1], scope);
  if (!yes.is_known()) return {};
  const Value no = evaluate(arguments[2], scope);
  return yes.kind == no.kind && are_equal(yes, no) == true ? yes : Value();
}

bool Evaluator::repeat(const Json& index, const Value& count, RowScope& scope,
                       const std::function<void()>& turn) {
  const auto turns = count.whole();
  if (!turns) return false;
  Value& variable = scope.indexes[place_in(index.items().back())];
  const Value outer = variable;
  i64 done = 0;
  for (; done < *turns && values.spend(1); ++done) {
    variable = Value::integer(static_cast<double>(done));
    turn();
  }
  variable = outer;
  return done >= *turns;
}

Value Evaluator::at_turn(const Json& index, const Value& turn, const Json& formula,
                         RowScope& scope) {
  Value& variable = scope.indexes[place_in(index.items().back())];
  const Value outer = std::exchange(variable, turn);
  const Value result = evaluate(formula, scope);
  variable = outer;
  return result;
}

/// Joins the lists that the turns of a loop give.
Value Evaluator::collect(Arguments arguments, RowScope& scope) {
  const Value count = evaluate(arguments[1], scope);
  std::vector<Value> items;
  bool are_lists = true;
  const bool is_whole = repeat(arguments[0], count, scope, [&] {
    const Value part = are_lists ? evaluate(arguments[2], scope) : Value();
    are_lists = part.is(Value::Kind::list) && values.spend(part.items().size());
    items.insert(items.end(), part.items().begin(), part.items().end());
  });
  Value list = is_whole && are_lists ? values.list(std::move(items)) : Value();
  list.causes = count.causes;
  return list;
}

/// A setting may have several names, of which one is the field with the default. The others reach
/// the config's constructor as extra keywords, which it applies last, so they win.
Value Evaluator::given(ConfigObject& config, std::string_view name) {
  const Json& fields = (*config.scope.row)["fields"];
  const Json& aliases = (*config.scope.row)["aliases"];
  std::vector<std::string_view> names{aliases.has(name) ? aliases[name].string() : name};
  for (const auto& [alias, target] : aliases.members()) {
    if (target.string() == names.front() && alias != names.front()) names.emplace_back(alias);
  }
  std::ranges::stable_partition(names, [&](std::string_view each) { return !fields.has(each); });
  for (const std::string_view each : names) {
    const Value stated = values.item(config.file, name_value(each));
    if (!stated.is(Value::Kind::absent)) return stated;
  }
  const Arguments about = fields[names.back()].items();
  if (about.empty()) return values.item(config.file, name_value(name));
  return values.as_setting(evaluate(about.back(), config.scope), config.file.dict()->json,
                           names.back(), true);
}

Value Evaluator::attribute(const Value& owner, std::string_view name) {
  ConfigObject* config = owner.config();
  if (!config) return {};
  const Json& row = *config->scope.row;
  if (row["aliases"].has(name)) name = row["aliases"][name].string();
  if (const auto own = config->changes.find(name); own != config->changes.end()) return own->second;
  if (const auto known = config->computed.find(name); known != config->computed.end())
    return known->second;
  if (name == "model_type") return name_value(config->model_type());
  if (row["computed"].has(name)) {
    config->computed[name] = {};
    return config->computed[name] = evaluate(row["computed"][name], config->scope);
  }
  if (name != "num_labels") return config->computed[name] = given(*config, name);

  const Value labels = attribute(owner, "id2label");
  if (labels.is(Value::Kind::unknown)) return {};
  const Value count = labels.dict() ? values.apply("len", {&labels, 1}) : given(*config, name);
  const bool is_default = count.is(Value::Kind::absent);
  return values.as_setting(is_default ? Value::integer(2) : count, config->file.dict()->json,
                           labels.dict() ? "the length of id2label" : name, is_default);
}

Value Evaluator::with(const Value& owner, const Value& key, const Value& value) {
  const ConfigObject* original = owner.config();
  if (!original) return values.with_item(owner, key, value);
  if (!key.is(Value::Kind::text) || !values.spend(original->changes.size() + 1)) return {};
  const Json& row = *original->scope.row;
  ConfigObject& copy = configs_.emplace_back();
  copy.scope = {&row, &copy};
  copy.file = original->file;
  copy.changes = original->changes;
  const Json& alias = row["aliases"][key.text()];
  copy.changes[std::string(alias.is_null() ? key.text() : alias.string())] = value;
  return {Value::Kind::config, &copy};
}

/// `per_layer_config` has settings of their own for some layers, under numbers such as "05".
Value Evaluator::layer_config(const Value& config, Value layer) {
  if (layer.is(Value::Kind::text))
    layer = values.apply("find", std::array{attribute(config, "layer_types"), layer});
  const Value all = attribute(config, "per_layer_config");
  if (all.is(Value::Kind::absent) || all.is(Value::Kind::null)) return config;
  const Value numbers = values.apply("keys", {&all, 1});
  if (layer.whole() < 0 || !numbers.is_known()) return {};

  Value result = config;
  for (const Value& number : numbers.items()) {
    if (parse_count(number.text()) != static_cast<u64>(*layer.whole())) continue;
    const Value own = values.item(all, number);
    const Value keys = values.apply("keys", {&own, 1});
    if (!keys.is_known()) return {};
    for (const Value& key : keys.items()) result = with(result, key, values.item(own, key));
  }
  return result;
}

}  // namespace unquant
