#include "schema/values.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/text.h"

namespace unquant {
namespace {

using Kind = Value::Kind;

Value real_value(double number) {
  return std::isfinite(number) ? Value{Kind::real, number} : Value();
}

Value count_value(size_t count) { return Value::integer(static_cast<double>(count)); }

Value truth_value(std::optional<bool> truth) { return truth ? Value::of(*truth) : Value(); }

/// JSON has only text for keys, so a number stands for its digits.
std::optional<std::string> key_text(const Value& key) {
  if (key.is(Kind::integer)) return fmt::format("{}", *key.whole());
  return key.is(Kind::text) ? std::optional(std::string(key.text())) : std::nullopt;
}

/// Python counts a negative index from the end.
std::optional<size_t> position_in(size_t size, const Value& index) {
  const auto at = index.whole();
  const auto count = static_cast<i64>(size);
  if (!at || *at >= count || *at < -count) return std::nullopt;
  return static_cast<size_t>(*at < 0 ? *at + count : *at);
}

Value arithmetic(std::string_view sign, const Value& a, const Value& b) {
  const double x = *a.number();
  const double y = *b.number();
  if (sign == "<") return Value::of(x < y);
  if (sign == "<=") return Value::of(x <= y);
  if (sign == "/") return y == 0 ? Value() : real_value(x / y);
  const bool is_whole = a.whole() && b.whole() && !(sign == "**" && y < 0);
  const auto result = is_whole ? Value::integer : real_value;
  if (sign == "+") return result(x + y);
  if (sign == "-") return result(x - y);
  if (sign == "*") return result(x * y);
  if (sign == "**") return result(std::pow(x, y));
  if (y == 0 || (sign != "%" && sign != "//")) return {};
  // The remainder has the sign of the divisor.
  double remainder = std::fmod(x, y);
  if (remainder != 0 && (remainder < 0) != (y < 0)) remainder += y;
  return result(sign == "%" ? remainder : std::round((x - remainder) / y));
}

Value function_of(std::string_view name, double x) {
  if (name == "int") return Value::integer(std::trunc(x));
  if (name == "ceil") return Value::integer(std::ceil(x));
  if (name == "floor") return Value::integer(std::floor(x));
  if (name == "round") return Value::integer(std::nearbyint(x));
  if (name == "sqrt") return real_value(std::sqrt(x));
  if (name == "log2") return real_value(std::log2(x));
  return name == "float" ? real_value(x) : Value();
}

}  // namespace

Value Value::integer(double number) {
  return std::abs(number) < 0x1p53 ? Value{Kind::integer, number} : Value();
}

std::optional<double> Value::number() const {
  const bool is_number = is(Kind::boolean) || is(Kind::integer) || is(Kind::real);
  return is_number ? std::optional(std::get<double>(data)) : std::nullopt;
}

std::optional<i64> Value::whole() const {
  if (!is(Kind::boolean) && !is(Kind::integer)) return std::nullopt;
  return static_cast<i64>(std::get<double>(data));
}

std::string_view Value::text() const {
  return is(Kind::text) ? std::get<std::string_view>(data) : std::string_view();
}

std::span<const Value> Value::items() const {
  return is(Kind::list) ? std::get<std::span<const Value>>(data) : std::span<const Value>();
}

const Dict* Value::dict() const { return is(Kind::dict) ? std::get<const Dict*>(data) : nullptr; }

ConfigObject* Value::config() const {
  return is(Kind::config) ? std::get<ConfigObject*>(data) : nullptr;
}

std::optional<bool> Value::truth() const {
  if (!is_known()) return std::nullopt;
  if (const Dict* members = dict()) {
    const auto is_removed = [](const auto& change) { return !change.second.is_known(); };
    if (!std::ranges::all_of(members->changes, is_removed)) return true;
    const bool has_json = members->json && members->json->is_set();
    return has_json && !members->changes.empty() ? std::nullopt : std::optional(has_json);
  }
  return is(Kind::config) || number().value_or(0) != 0 || !text().empty() || !items().empty();
}

std::optional<bool> are_equal(const Value& a, const Value& b) {
  if (!a.is_known() || !b.is_known()) return std::nullopt;
  if (a.number() || b.number()) return a.number() == b.number();
  if (a.kind != b.kind || a.text() != b.text() || a.items().size() != b.items().size())
    return false;
  if (a.dict() || a.config()) return std::nullopt;
  for (size_t i = 0; i < a.items().size(); ++i) {
    if (const auto equal = are_equal(a.items()[i], b.items()[i]); equal != true) return equal;
  }
  return true;
}

bool Values::spend(u64 steps) {
  steps_left_ -= std::min(steps, steps_left_);
  return steps_left_ > 0;
}

Value Values::text(std::string text) {
  if (!spend(text.size())) return {};
  return {Kind::text, std::string_view(texts_.emplace_back(std::move(text)))};
}

Value Values::list(std::vector<Value> items) {
  if (!spend(items.size())) return {};
  return {Kind::list, std::span<const Value>(lists_.emplace_back(std::move(items)))};
}

Value Values::dict(Dict dict) {
  if (!spend(dict.changes.size())) return {};
  return {Kind::dict, &dicts_.emplace_back(std::move(dict))};
}

Value Values::from(const Json& json) {
  if (json.is_null()) return {Kind::null};
  if (const auto truth = json.boolean()) return Value::of(*truth);
  if (const auto number = json.number()) {
    const std::string_view digits = json.source().substr(json.source().starts_with('-') ? 1 : 0);
    return is_digits(digits) ? Value::integer(*number) : Value{Kind::real, *number};
  }
  // This is how transformers writes an infinite float.
  if (json.has("__float__")) return {};
  if (json.is_object()) return dict({&json});
  if (!json.is_array()) return {Kind::text, json.string()};

  if (const auto known = arrays_.find(&json); known != arrays_.end()) return known->second;
  if (!spend(json.source().size())) return {};
  std::vector<Value> items;
  for (const Json& item : json.items()) items.push_back(from(item));
  return arrays_[&json] = list(std::move(items));
}

Value Values::as_setting(Value value, const Json* level, std::string_view key, bool is_default) {
  const auto number = value.number();
  if (!number && !value.is(Kind::list) && !value.is(Kind::text)) return value;
  const auto found = std::ranges::find_if(
      settings_, [&](const Setting& each) { return each.level == level && each.key == key; });
  const auto place = static_cast<size_t>(found - settings_.begin());
  if (place >= value.causes.size()) return value;
  if (found == settings_.end()) {
    std::string said = "has " + count_of(value.items().size(), "item");
    if (number) said = fmt::format("is {}", *number);
    if (value.is(Kind::boolean)) said = fmt::format("is {}", *number != 0);
    if (value.is(Kind::text)) said = "is " + quote(value.text());
    settings_.push_back({level, std::string(key),
                         fmt::format("{} {}{}", key, said, is_default ? " by default" : "")});
  }
  value.causes.set(place);
  return value;
}

std::optional<std::span<const Value>> Values::elements(const Value& value) {
  if (value.is(Kind::list))
    return spend(value.items().size()) ? std::optional(value.items()) : std::nullopt;
  std::vector<Value> found;
  if (const Dict* members = value.dict()) {
    if (members->json && !spend(members->json->members().size())) return std::nullopt;
    for (const Json::Member* member :
         members->json ? members->json->members_in_order() : std::vector<const Json::Member*>()) {
      if (!members->changes.contains(member->first) &&
          &(*members->json)[member->first] == &member->second)
        found.push_back({Kind::text, std::string_view(member->first)});
    }
    for (const auto& [key, member] : members->changes) {
      if (!member.is(Kind::absent)) found.push_back({Kind::text, std::string_view(key)});
    }
  } else if (!value.is(Kind::text) || !spend(value.text().size())) {
    return std::nullopt;
  }
  for (size_t i = 0; i < value.text().size(); ++i)
    found.push_back({Kind::text, value.text().substr(i, 1)});
  const Value all = list(std::move(found));
  return all.is_known() ? std::optional(all.items()) : std::nullopt;
}

Value Values::item(const Value& owner, const Value& key) {
  if (const Dict* members = owner.dict()) {
    const auto name = key_text(key);
    if (!name) return {};
    if (const auto own = members->changes.find(*name); own != members->changes.end())
      return own->second;
    if (!members->json || !members->json->has(*name)) return {Kind::absent};
    return as_setting(from((*members->json)[*name]), members->json, *name, false);
  }
  const auto at = position_in(std::max(owner.items().size(), owner.text().size()), key);
  if (!at) return {};
  Value found =
      owner.is(Kind::list) ? owner.items()[*at] : Value{Kind::text, owner.text().substr(*at, 1)};
  found.causes |= owner.causes;
  return found;
}

Value Values::with_item(const Value& owner, const Value& key, const Value& value) {
  if (const auto name = key_text(key); name && owner.dict()) {
    Dict changed = *owner.dict();
    changed.changes[*name] = value;
    return dict(std::move(changed));
  }
  const auto at = position_in(owner.items().size(), key);
  if (!at || value.is(Kind::absent)) return {};
  std::vector<Value> items(owner.items().begin(), owner.items().end());
  items[*at] = value;
  return list(std::move(items));
}

Value Values::apply(std::string_view operation, std::span<const Value> arguments) {
  if (arguments.empty() || !std::ranges::all_of(arguments, &Value::is_known)) return {};
  if (operation == "item") return item(arguments.front(), arguments.back());
  Value result = arguments.size() == 1   ? compute(operation, arguments[0])
                 : arguments.size() == 2 ? compute(operation, arguments[0], arguments[1])
                                         : slice(arguments[0], arguments.subspan(1));
  for (const Value& argument : arguments) result.causes |= argument.causes;
  return result;
}

Value Values::compute(std::string_view operation, const Value& a) {
  if (operation == "not") return a.truth() ? Value::of(!*a.truth()) : Value();
  if (operation == "str") return key_text(a) ? text(*key_text(a)) : Value();
  if (const auto number = a.number()) return function_of(operation, *number);
  if (operation == "len" && a.is(Kind::list)) return count_value(a.items().size());
  if (a.is(Kind::text)) {
    const auto count = parse_count(a.text());
    if (operation == "int") return count ? count_value(*count) : Value();
    if (operation == "lower") return text(lowercase(a.text()));
    if (operation == "strip") return contains_any(a.text(), {" ", "\n", "\t"}) ? Value() : a;
  }
  if (operation == "dict" && a.dict()) return a;
  const auto items = elements(a);
  return items ? reduce(operation, *items) : Value();
}

Value Values::reduce(std::string_view operation, std::span<const Value> items) {
  if (operation == "len") return count_value(items.size());
  if (operation == "keys") return {Kind::list, items};
  if (operation == "all" || operation == "any") {
    const bool decisive = operation == "any";
    const auto has = [&](std::optional<bool> truth) {
      return std::ranges::any_of(items, [&](const Value& each) { return each.truth() == truth; });
    };
    if (has(decisive)) return Value::of(decisive);
    return has(std::nullopt) ? Value() : Value::of(!decisive);
  }
  if (operation == "dict") {
    Dict made;
    for (const Value& pair : items) {
      const auto key = pair.items().size() == 2 ? key_text(pair.items()[0]) : std::nullopt;
      if (!key) return {};
      made.changes[*key] = pair.items()[1];
    }
    return dict(std::move(made));
  }

  const auto is_number = [](const Value& each) { return each.number().has_value(); };
  const bool are_numbers = std::ranges::all_of(items, is_number);
  if (operation == "sum" || operation == "prod") {
    Value total = Value::integer(operation == "sum" ? 0 : 1);
    for (const Value& each : items)
      total = apply(operation == "sum" ? "+" : "*", std::array{total, each});
    return total;
  }
  if (!are_numbers && !std::ranges::all_of(items, [](auto& each) { return each.is(Kind::text); }))
    return {};
  std::vector<Value> sorted(items.begin(), items.end());
  const auto order = [](const Value& each) { return std::pair(each.number(), each.text()); };
  std::ranges::sort(sorted, {}, order);
  if (operation == "set")
    sorted.erase(std::ranges::unique(sorted, {}, order).begin(), sorted.end());
  if (operation == "set" || operation == "sorted") return list(std::move(sorted));
  if (sorted.empty() || (operation != "min" && operation != "max")) return {};
  return operation == "min" ? sorted.front() : sorted.back();
}

Value Values::compute(std::string_view operation, const Value& a, const Value& b) {
  if (operation == "==") return spend(a.items().size()) ? truth_value(are_equal(a, b)) : Value();
  if (a.number() && b.number()) return arithmetic(operation, a, b);
  if (operation == "*")
    return a.whole() ? repeat(b, *a.whole()) : b.whole() ? repeat(a, *b.whole()) : Value();
  if (operation == "in") return search(operation, b, a);
  if (operation == "find" || operation == "count") return search(operation, a, b);
  if (a.kind != b.kind) return {};

  if (operation == "merge" && a.dict()) {
    const auto keys = elements(b);
    if (!keys) return {};
    Dict merged = *a.dict();
    for (const Value& key : *keys) merged.changes[std::string(key.text())] = item(b, key);
    return dict(std::move(merged));
  }
  std::vector<Value> items(a.items().begin(), a.items().end());
  if (operation == "+" && a.is(Kind::list)) {
    items.insert(items.end(), b.items().begin(), b.items().end());
    return list(std::move(items));
  }
  if (!a.is(Kind::text)) return {};
  if (operation == "+") return text(fmt::format("{}{}", a.text(), b.text()));
  if (operation == "startswith") return Value::of(a.text().starts_with(b.text()));
  if (operation != "split" || b.text().size() != 1 || !spend(a.text().size())) return {};
  for (const std::string_view piece : split(a.text(), b.text().front()))
    items.push_back({Kind::text, piece});
  return list(std::move(items));
}

Value Values::search(std::string_view operation, const Value& sequence, const Value& wanted) {
  if (operation == "in" && sequence.dict()) {
    const Value found = item(sequence, wanted);
    return found.is(Kind::unknown) ? Value() : Value::of(found.is_known());
  }
  if (sequence.is(Kind::text) && wanted.text().size() != 1) {
    const bool is_part = operation == "in" && wanted.is(Kind::text);
    return is_part ? Value::of(contains(sequence.text(), wanted.text())) : Value();
  }
  const auto items = elements(sequence);
  if (!items) return {};
  size_t count = 0;
  for (const Value& each : *items) {
    const auto equal = are_equal(each, wanted);
    if (!equal) return {};
    if (*equal && operation == "find")
      return count_value(static_cast<size_t>(&each - items->data()));
    if (*equal) ++count;
  }
  if (operation == "find") return {};
  return operation == "in" ? Value::of(count > 0) : count_value(count);
}

Value Values::repeat(const Value& sequence, i64 times) {
  const auto count = static_cast<u64>(std::clamp<i64>(times, 0, UINT32_MAX));
  const std::span<const Value> once = sequence.items();
  if (!sequence.is(Kind::list) || !spend(count * (once.size() + 1))) return {};
  std::vector<Value> items;
  for (u64 i = 0; i < count; ++i) items.insert(items.end(), once.begin(), once.end());
  return list(std::move(items));
}

Value Values::slice(const Value& owner, std::span<const Value> bounds) {
  const auto is_bound = [](const Value& each) { return each.whole() || each.is(Kind::null); };
  const i64 step = bounds.back().whole().value_or(1);
  if (!owner.is(Kind::list) || bounds.size() != 3 || !std::ranges::all_of(bounds, is_bound) ||
      step == 0)
    return {};
  const auto size = std::ssize(owner.items());
  const i64 lowest = step > 0 ? 0 : -1;
  const auto place = [&](const Value& bound, bool defaults_to_lowest) {
    const auto at = bound.whole();
    if (!at) return defaults_to_lowest ? lowest : size + lowest;
    return std::clamp(*at < 0 ? *at + size : *at, lowest, size + lowest);
  };
  const i64 stop = place(bounds[1], step < 0);
  std::vector<Value> items;
  for (i64 i = place(bounds[0], step > 0); step > 0 ? i < stop : i > stop; i += step)
    items.push_back(owner.items()[static_cast<size_t>(i)]);
  return list(std::move(items));
}

}  // namespace unquant
