#include "core/json.h"

#include <cmath>

#include "core/json_document.h"

namespace unquant {
namespace {

Json copy_of(simdjson::dom::element value) {
  using simdjson::dom::element_type;
  switch (value.type()) {
    case element_type::OBJECT: {
      Json::Object members;
      for (const auto member : simdjson::dom::object(value)) {
        members.insert_or_assign(std::string(member.key), copy_of(member.value));
      }
      return Json::of(std::move(members));
    }
    case element_type::ARRAY: {
      Json::Array items;
      for (const auto item : simdjson::dom::array(value)) items.push_back(copy_of(item));
      return Json::of(std::move(items));
    }
    case element_type::STRING: return Json::of(std::string(std::string_view(value)));
    case element_type::BOOL: return Json::of(static_cast<bool>(value));
    case element_type::NULL_VALUE: return {};
    default: return Json::of(static_cast<double>(value));
  }
}

}  // namespace

Json Json::parse(std::string text, const std::string& file, Code malformed) {
  return copy_of(JsonDocument(std::move(text), Dialect::python, file, malformed).root());
}

const Json& Json::operator[](std::string_view key) const {
  static const Json null;
  const auto found = members().find(key);
  return found == members().end() ? null : found->second;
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
  const double value = number().value_or(0);
  if (value < 1 || value > 0x1p53 || value != std::floor(value)) return std::nullopt;
  return static_cast<u64>(value);
}

std::string_view Json::string() const {
  const auto* value = std::get_if<std::string>(&value_);
  return value ? *value : std::string_view();
}

std::span<const Json> Json::items() const {
  const auto* value = std::get_if<Array>(&value_);
  return value ? *value : std::span<const Json>();
}

const Json::Object& Json::members() const {
  static const Object none;
  const auto* value = std::get_if<Object>(&value_);
  return value ? *value : none;
}

}  // namespace unquant
