#include "base/json.h"

#include <algorithm>
#include <cmath>

#include "base/json_document.h"
#include "base/text.h"

namespace unquant {

struct Json::LazyArray {
  std::string text;
  std::optional<std::vector<Json>> items{};
};

struct JsonBuilder {
  static Json copy_of(simdjson::dom::element value) {
    using simdjson::dom::element_type;
    Json json;
    switch (value.type()) {
      case element_type::OBJECT: json.value_ = members_of(simdjson::dom::object(value)); break;
      case element_type::ARRAY:
        json.value_ = std::make_shared<Json::LazyArray>(Json::LazyArray{simdjson::minify(value)});
        break;
      case element_type::STRING: json.value_ = std::string(std::string_view(value)); break;
      case element_type::BOOL: json.value_ = static_cast<bool>(value); break;
      case element_type::NULL_VALUE: break;
      default: json.value_ = static_cast<double>(value);
    }
    return json;
  }

  static Json::Object members_of(simdjson::dom::object object) {
    struct Field {
      std::string_view key;
      simdjson::dom::element value;
      size_t position;
    };
    std::vector<Field> fields;
    fields.reserve(object.size());
    for (const auto field : object) fields.push_back({field.key, field.value, fields.size()});
    std::ranges::sort(fields, {},
                      [](const Field& field) { return std::pair(field.key, field.position); });

    Json::Object members;
    members.reserve(fields.size());
    for (size_t i = 0; i < fields.size(); ++i) {
      if (i + 1 < fields.size() && fields[i + 1].key == fields[i].key) continue;
      members.emplace_back(fields[i].key, copy_of(fields[i].value)).second.position_ =
          fields[i].position;
    }
    return members;
  }
};

Json Json::parse(std::string text, const std::string& file, Code malformed) {
  const JsonDocument document(std::move(text), JsonSyntax::python, file, malformed);
  return JsonBuilder::copy_of(document.root());
}

const Json* Json::find(std::string_view key) const {
  const auto all = members();
  const auto found = std::ranges::lower_bound(
      all, key, {}, [](const Member& member) { return std::string_view(member.first); });
  return found != all.end() && found->first == key ? &found->second : nullptr;
}

const Json& Json::operator[](std::string_view key) const {
  static const Json null;
  const Json* found = find(key);
  return found ? *found : null;
}

bool Json::is_set() const {
  if (const auto* array = std::get_if<Array>(&value_)) return (*array)->text != "[]";
  return boolean().value_or(false) || number().value_or(0) != 0 || !string().empty() ||
         !members().empty();
}

std::optional<bool> Json::boolean() const {
  const auto* value = std::get_if<bool>(&value_);
  return value ? std::optional(*value) : std::nullopt;
}

std::optional<double> Json::number() const {
  const auto* value = std::get_if<double>(&value_);
  return value ? std::optional(*value) : std::nullopt;
}

std::optional<u64> Json::count() const {
  const double value = number().value_or(static_cast<double>(parse_count(string()).value_or(0)));
  if (value < 1 || value > 0x1p53 || value != std::floor(value)) return std::nullopt;
  return static_cast<u64>(value);
}

std::string_view Json::string() const {
  const auto* value = std::get_if<std::string>(&value_);
  return value ? *value : std::string_view();
}

std::span<const Json> Json::items() const {
  if (!is_array()) return {};
  LazyArray& array = *std::get<Array>(value_);
  if (!array.items) {
    const JsonDocument document(array.text, JsonSyntax::python, {}, Code::bad_config);
    const simdjson::dom::array items(document.root());
    std::vector<Json> copies;
    copies.reserve(items.size());
    for (const auto item : items) copies.push_back(JsonBuilder::copy_of(item));
    array.items = std::move(copies);
  }
  return *array.items;
}

std::span<const Json::Member> Json::members() const {
  const auto* value = std::get_if<Object>(&value_);
  return value ? *value : std::span<const Member>();
}

bool Json::has_nested_objects() const {
  return is_array() && contains(std::get<Array>(value_)->text, "{");
}

bool Json::operator==(const Json& other) const {
  if (!is_array() || !other.is_array()) return value_ == other.value_;
  return std::get<Array>(value_)->text == std::get<Array>(other.value_)->text;
}

std::string Json::text() const {
  constexpr size_t longest = 60;
  if (const auto* array = std::get_if<Array>(&value_)) {
    const std::string& text = (*array)->text;
    return text.size() > longest ? text.substr(0, longest) + "..." : text;
  }
  if (is_object()) return is_set() ? "{...}" : "{}";
  if (boolean()) return *boolean() ? "true" : "false";
  if (number()) return fmt::format("{}", *number());
  return is_null() ? "null" : quote(string());
}

}  // namespace unquant
