#include "commands/quantize/config_graft.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/json.h"
#include "base/json_text.h"
#include "base/text.h"
#include "checkpoint/config_edit.h"

namespace unquant::encode {
namespace {

/// Far more than a real config has. Comparing takes a hundred bytes for each item of an array.
constexpr size_t most_compared_bytes = 4 * MiB;

size_t skip_space(std::string_view text, size_t at) {
  return std::min(text.find_first_not_of(json_space, at), text.size());
}

/// The value that starts at `at`, or after the space there.
std::string_view value_at(std::string_view text, size_t at) {
  const size_t begin = skip_space(text, at);
  size_t end = begin;
  for (size_t depth = 0; end == begin || depth > 0; end = json_token_end(text, end)) {
    if (text[end] == '{' || text[end] == '[') ++depth;
    if (text[end] == '}' || text[end] == ']') --depth;
  }
  return text.substr(begin, end - begin);
}

size_t offset_in(std::string_view text, std::string_view part) {
  return static_cast<size_t>(part.data() - text.data());
}

/// The members of an object, or the items of an array, as parts of its text.
class Container {
 public:
  struct Member {
    std::string key;         ///< Of an item: its position.
    std::string_view whole;  ///< With the space before it.
    std::string_view value;
  };

  explicit Container(std::string_view text) {
    for (size_t at = 1; skip_space(text, at) + 1 < text.size();) {
      std::string key = std::to_string(members_.size());
      std::string_view value = value_at(text, at);
      if (text[0] == '{') {
        key = Json::parse(std::string(value), {}).string();
        value = value_at(text, skip_space(text, offset_in(text, value) + value.size()) + 1);
      }
      const size_t end = offset_in(text, value) + value.size();
      positions_[key] = members_.size();
      members_.push_back({std::move(key), text.substr(at, end - at), value});
      at = skip_space(text, end) + 1;
    }
  }

  std::span<const Member> members() const { return members_; }
  size_t distinct_keys() const { return positions_.size(); }

  /// The last with this key, as in Python; or null.
  const Member* find(const std::string& key) const {
    const auto found = positions_.find(key);
    return found == positions_.end() ? nullptr : &members_[found->second];
  }

 private:
  std::vector<Member> members_;
  std::map<std::string, size_t> positions_;
};

bool is_container(std::string_view value) { return value[0] == '{' || value[0] == '['; }

bool equal_as_json(std::string_view a, std::string_view b) {
  if (a == b) return true;
  if (!is_container(a) || a[0] != b[0]) {
    // Strings may differ in their escapes, and numbers in their spelling.
    if (a[0] == '"' && b[0] == '"')
      return Json::parse(std::string(a), {}) == Json::parse(std::string(b), {});
    const auto is_short_number = [](std::string_view value) {
      return value.find_first_not_of("0123456789+-.eE") == std::string_view::npos &&
             value.size() <= 15;
    };
    return is_short_number(a) && is_short_number(b) &&
           Json::parse(std::string(a), {}) == Json::parse(std::string(b), {});
  }
  const Container first(a);
  const Container second(b);
  return first.distinct_keys() == second.distinct_keys() &&
         std::ranges::all_of(first.members(), [&](const Container::Member& member) {
           const Container::Member* other = second.find(member.key);
           return other && equal_as_json(first.find(member.key)->value, other->value);
         });
}

/// All three are containers of one kind. `stripped` is `reference` without its quantization.
std::string graft(std::string_view dense, std::string_view reference, std::string_view stripped,
                  bool is_model_config) {
  const Container target(dense);
  const Container source(reference);
  const Container kept(stripped);
  is_model_config = dense[0] == '{' && (is_model_config || source.find("model_type"));

  std::map<const char*, std::pair<size_t, std::string>> replacements;  // By what they replace.
  std::string added;
  for (const Container::Member& member : source.members()) {
    if (source.find(member.key) != &member) continue;
    const Container::Member* present = target.find(member.key);
    const Container::Member* rest = kept.find(member.key);
    if (rest && rest->value[0] != member.value[0]) rest = nullptr;  // That is an earlier duplicate.
    const bool nested_config = member.key.ends_with("_config");
    std::string value(member.value);
    if (rest && !(is_model_config && is_one_of(member.key, {"dtype", "torch_dtype"}))) {
      const bool has_any = is_container(member.value) &&
                           (rest->value != member.value || contains(member.value, "dtype\""));
      if (has_any && present && present->value[0] == member.value[0]) {
        value = graft(present->value, member.value, rest->value, nested_config);
      } else if (member.value[0] == '{' && dense[0] == '{' && rest->value != member.value) {
        value = graft("{}", member.value, rest->value, nested_config);
      } else {
        continue;
      }
    }
    if (present) {
      replacements[present->value.data()] = {present->value.size(), std::move(value)};
    } else {
      const bool first = added.empty() && target.members().empty();
      added += fmt::format("{}{}{}", first ? "" : ",",
                           member.whole.substr(0, offset_in(member.whole, member.value)), value);
    }
  }

  // The two keys are one setting, which transformers has renamed. Where only DENSE has one of them,
  // it must not contradict the other, since loaders differ on which they read.
  for (const auto& [own, other] : {std::pair("dtype", "torch_dtype"), {"torch_dtype", "dtype"}}) {
    const Container::Member* present = target.find(own);
    const Container::Member* stated = source.find(other);
    if (is_model_config && present && stated && !source.find(own))
      replacements[present->value.data()] = {present->value.size(), std::string(stated->value)};
  }

  const std::string_view last =
      target.members().empty() ? dense.substr(0, 1) : target.members().back().value;
  replacements[last.data() + last.size()] = {0, std::move(added)};
  std::string result;
  const char* done = dense.data();
  for (const auto& [start, replacement] : replacements) {
    result.append(done, start).append(replacement.second);
    done = start + replacement.first;
  }
  return result.append(done, dense.data() + dense.size());
}

}  // namespace

std::string graft_config(std::string_view dense, std::string_view reference,
                         std::span<const std::string_view> removed_keys) {
  if (reference.starts_with(byte_order_mark)) reference.remove_prefix(byte_order_mark.size());
  const ConfigEdit strip{std::nullopt, false, removed_keys};
  std::string result = edit_config(dense, strip);
  const std::string stripped = edit_config(reference, strip);
  const std::string_view target = value_at(result, 0);
  const std::string_view source = value_at(reference, 0);
  if (target[0] != '{' || source[0] != '{') return result;

  const std::string grafted = graft(target, source, value_at(stripped, 0), true);
  if (source.size() <= most_compared_bytes && equal_as_json(grafted, source))
    return std::string(reference);
  return result.replace(offset_in(result, target), target.size(), grafted);
}

}  // namespace unquant::encode
