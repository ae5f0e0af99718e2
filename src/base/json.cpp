#include "base/json.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "base/json_document.h"
#include "base/text.h"

namespace unquant {
namespace {

constexpr bool is_punctuation(char c) {
  return c == '{' || c == '}' || c == '[' || c == ']' || c == ':' || c == ',';
}

}  // namespace

size_t json_token_end(std::string_view text, size_t begin) {
  size_t end = begin;
  if (text[begin] != '"') {
    while (end < text.size() && text[end] != '"' && !is_punctuation(text[end]) &&
           !is_json_space(text[end]))
      ++end;
    return std::max(end, begin + 1);
  }
  for (++end; end < text.size() && text[end] != '"';) end += text[end] == '\\' ? 2 : 1;
  return std::min(end + 1, text.size());
}

size_t find_json_fault(std::string_view text,
                       const std::function<bool(std::string_view)>& is_valid_scalar) {
  enum class Next : char { value, key, colon, comma };
  Next next = Next::value;
  std::string closers;  // One for each container that is open.
  char previous = 0;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
    end = json_token_end(text, begin);
    const char c = text[begin];
    if (is_json_space(c)) continue;
    const bool may_close = next == Next::comma || previous == '{' || previous == '[';
    previous = c;

    if (may_close && closers.ends_with(c)) {
      closers.pop_back();
      next = Next::comma;
    } else if (next == Next::comma && c == ',' && !closers.empty()) {
      next = closers.back() == '}' ? Next::key : Next::value;
    } else if (next == Next::colon && c == ':') {
      next = Next::value;
    } else if (next == Next::value && (c == '{' || c == '[')) {
      closers += c == '{' ? '}' : ']';
      next = c == '{' ? Next::key : Next::value;
    } else if ((next == Next::value || (next == Next::key && c == '"')) &&
               is_valid_scalar(text.substr(begin, end - begin))) {
      next = next == Next::key ? Next::colon : Next::comma;
    } else {
      return begin;
    }
  }
  return text.size();
}

namespace {

/// JSON text with `gap` after each comma and colon, and no other space. It stops at `enough` bytes.
std::string without_space(std::string_view text, std::string_view gap, size_t enough) {
  std::string result;
  for (size_t begin = 0, end = 0; begin < text.size() && result.size() < enough; begin = end) {
    end = json_token_end(text, begin);
    if (!is_json_space(text[begin])) result += text.substr(begin, end - begin);
    if (text[begin] == ',' || text[begin] == ':') result += gap;
  }
  return result;
}

}  // namespace

/// Walks a document that simdjson has parsed and its text side by side. The one has the values, and
/// the other says where they are.
class JsonBuilder {
 public:
  JsonBuilder(std::shared_ptr<const std::string> file, std::string_view text,
              bool takes_items = false)
      : file_(std::move(file)), text_(text), takes_items_(takes_items) {}

  Json take(simdjson::dom::element value) { return take(value, at_); }

  /// Parses the text, which must be that of an array, and calls `visit` with each item.
  void for_each_item(const auto& visit) {
    const JsonDocument document(std::string(text_), JsonSyntax::python, {}, Code::bad_config);
    for (const auto item : simdjson::dom::array(document.root())) {
      skip_token();  // The bracket, or a comma.
      visit(take(item));
    }
  }

 private:
  void skip_space() { at_ = text_.find_first_not_of(json_space, at_); }

  char skip_token() {
    skip_space();
    return text_[std::exchange(at_, json_token_end(text_, at_))];
  }

  Json take(simdjson::dom::element value, size_t lead) {
    using simdjson::dom::element_type;
    skip_space();
    const size_t begin = at_;
    Json json;
    switch (value.type()) {
      case element_type::OBJECT: json.value_ = take_object(simdjson::dom::object(value)); break;
      case element_type::ARRAY: json.value_ = take_array(simdjson::dom::array(value)); break;
      case element_type::STRING: json.value_ = std::string(std::string_view(value)); break;
      case element_type::BOOL: json.value_ = static_cast<bool>(value); break;
      case element_type::NULL_VALUE: break;
      default: json.value_ = static_cast<double>(value);
    }
    for (size_t depth = 0; at_ == begin || depth > 0;) {
      const char token = skip_token();
      if (token == '[') ++depth;
      if (token == ']') --depth;
    }
    json.file_ = file_;
    json.source_ = text_.substr(begin, at_ - begin);
    json.lead_length_ = begin - lead;
    return json;
  }

  Json::Array take_array(simdjson::dom::array array) {
    auto items = std::make_shared<Json::Array::element_type>();
    if (!takes_items_) return items;
    items->emplace().reserve(array.size());
    skip_token();
    for (const auto item : array) {
      (*items)->push_back(take(item));
      skip_token();
    }
    if ((*items)->empty()) skip_token();
    return items;
  }

  Json::Object take_object(simdjson::dom::object object) {
    std::vector<Json::Member> members;
    members.reserve(object.size());
    skip_token();
    for (const auto field : object) {
      const size_t lead = at_;
      skip_token();  // The key,
      skip_token();  // and its colon.
      members.emplace_back(field.key, take(field.value, lead));
      skip_token();
    }
    if (members.empty()) skip_token();

    // The last of two equal keys sorts first, and is the one that counts.
    std::ranges::sort(members, [](const Json::Member& a, const Json::Member& b) {
      return a.first == b.first ? b.second.precedes(a.second) : a.first < b.first;
    });
    size_t counted = 0;
    for (Json::Member& member : members) {
      if (counted > 0 && members[counted - 1].first == member.first) continue;
      if (&members[counted] != &member) std::swap(members[counted], member);
      ++counted;
    }
    return {std::move(members), counted};
  }

  std::shared_ptr<const std::string> file_;
  std::string_view text_;
  bool takes_items_;
  size_t at_ = 0;
};

Json Json::parse_whole(std::string text) {
  const JsonDocument document(text, JsonSyntax::python, {}, Code::internal_error);
  const auto whole = std::make_shared<const std::string>(std::move(text));
  return JsonBuilder(whole, *whole, true).take(document.root());
}

Json Json::parse(std::string text, const std::string& file, Code malformed) {
  const JsonDocument document(text, JsonSyntax::python, file, malformed);
  if (text.starts_with(byte_order_mark)) text.erase(0, byte_order_mark.size());
  const auto whole = std::make_shared<const std::string>(std::move(text));
  Json root = JsonBuilder(whole, *whole).take(document.root());
  root.source_ = *whole;
  root.lead_length_ = 0;
  return root;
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
  if (is_array())
    return source_[source_.find_first_not_of(json_space, source_.find('[') + 1)] != ']';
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
  std::optional<std::vector<Json>>& items = *std::get<Array>(value_);
  if (!items) {
    items.emplace();
    JsonBuilder(file_, source_).for_each_item([&](Json item) {
      items->push_back(std::move(item));
    });
  }
  return *items;
}

std::span<const Json::Member> Json::members() const {
  const auto* object = std::get_if<Object>(&value_);
  return object ? std::span(object->members).first(object->counted) : std::span<const Member>();
}

std::vector<const Json::Member*> Json::members_in_order() const {
  std::vector<const Member*> all;
  if (!is_object()) return all;
  for (const Member& member : std::get<Object>(value_).members) all.push_back(&member);
  std::ranges::sort(all, [](auto* a, auto* b) { return a->second.precedes(b->second); });
  return all;
}

bool Json::has_nested_objects() const {
  return is_array() && contains(source_, "{") && contains(source_, ":");
}

bool Json::operator==(const Json& other) const {
  if (value_.index() != other.value_.index()) return false;
  if (file_ && source_ == other.source_) return true;
  if (is_array()) return std::ranges::equal(items(), other.items());
  if (is_object()) return std::ranges::equal(members(), other.members());
  // A long number may have lost digits, and NaN and the infinities all read as -1.
  const auto is_exact = [](std::string_view text) {
    return text.size() <= 15 && text.find_first_not_of("0123456789+-.eE") == std::string_view::npos;
  };
  if (number()) return number() == other.number() && is_exact(source_) && is_exact(other.source_);
  return boolean() == other.boolean() && string() == other.string();
}

std::string Json::text() const {
  constexpr size_t longest = 60;
  if (is_array()) {
    const std::string text = without_space(source_, "", longest + 1);
    return text.size() > longest ? text.substr(0, longest) + "..." : text;
  }
  if (is_object()) return is_set() ? "{...}" : "{}";
  if (boolean()) return *boolean() ? "true" : "false";
  if (number()) return fmt::format("{}", *number());
  return is_null() ? "null" : quote(string());
}

std::string Json::on_one_line() const { return without_space(source_, " ", SIZE_MAX); }

std::string Json::edited(const Edit& edit, std::string_view added) const {
  size_t done = source_.find_first_not_of(json_space) + 1;
  std::string text(source_.substr(0, done));
  std::string separator;  // The comma after the last one that stays, with any space before that.
  const auto visit = [&](std::string_view key, const Json& value) {
    done = static_cast<size_t>(value.source_.data() - source_.data()) + value.source_.size();
    const std::optional<std::string> replacement = edit(key, value);
    if (!replacement) return;
    text.append(separator).append(value.lead()).append(*replacement);
    const size_t next = source_.find_first_not_of(json_space, done);
    separator.assign(source_.substr(done, source_[next] == ',' ? next - done : 0)).append(",");
  };
  for (const Member* member : members_in_order()) visit(member->first, member->second);
  // One item at a time, since a tree of them all can take far more memory than their text.
  if (is_array())
    JsonBuilder(file_, source_).for_each_item([&](const Json& item) { visit({}, item); });
  if (!added.empty()) text.append(separator).append(added);
  return text.append(source_.substr(done));
}

std::string Json::with(std::string_view key, std::string_view value) const {
  std::string text(source_);
  if (const Json* old = find(key))
    return text.replace(old->source_.data() - source_.data(), old->source_.size(), value);

  // A new member comes first, and is indented as the one that did.
  const size_t start = text.find('{') + 1;
  const size_t indent = text.find_first_not_of(json_space, start) - start;
  return text.insert(start, fmt::format(R"({}"{}": {}{})", source_.substr(start, indent), key,
                                        value, is_set() ? "," : ""));
}

}  // namespace unquant
