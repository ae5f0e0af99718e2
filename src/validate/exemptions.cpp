#include "validate/exemptions.h"

#include <algorithm>

namespace unquant {
namespace {

/// Without the components that wrappers put in front. An expression may escape their dots.
std::string_view unwrapped(std::string_view name) {
  for (size_t before = 0; before != name.size();) {
    before = name.size();
    for (const std::string_view wrapper :
         {"model.", "model\\.", "language_model.", "language_model\\."}) {
      if (name.starts_with(wrapper)) name.remove_prefix(wrapper.size());
    }
  }
  return name;
}

/// The name under which servers fuse `module` with its neighbours; else `module`.
std::string fused_name(std::string_view module) {
  const std::string_view last = last_component(module);
  const std::string parent(module_of(module));
  if (is_one_of(last, {"q_proj", "k_proj", "v_proj"})) return parent + "qkv_proj";
  return is_one_of(last, {"gate_proj", "up_proj"}) ? parent + "gate_up_proj" : std::string(module);
}

}  // namespace

Exemptions::Exemptions(const Description& about) {
  for (const auto& [settings, file] : about.settings()) {
    for (const char* key :
         {"ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules"}) {
      const Json& list = (*settings)[key];
      for (const Json& entry : list.is_array() ? list.items() : std::span(&list, 1)) {
        std::string_view text = entry.string();
        const bool is_expression = text.starts_with("re:");
        if (is_expression) text.remove_prefix(text.starts_with("re:^") ? 4 : 3);
        as_written_.add(text, is_expression);
        // In the expression "model.*head", the dot is not the wrapper's.
        const std::string_view rest = unwrapped(text);
        const bool cuts_a_repeat = is_expression && rest.find_first_of("*+?{") == 0;
        unwrapped_.add(cuts_a_repeat ? text : rest, is_expression);
      }
    }
  }
  as_written_.finish();
  unwrapped_.finish();
}

bool Exemptions::covers(std::string_view module) const {
  const auto is_listed = [&](const std::string& name) {
    return as_written_.match(name) || unwrapped_.match(std::string(unwrapped(name)));
  };
  return is_listed(std::string(module)) || is_listed(fused_name(module));
}

void Exemptions::Patterns::add(std::string_view text, bool is_expression) {
  using enum PatternIndex::Syntax;
  if (text.empty() && !is_expression) return;
  const std::optional<Regex>& expression =
      expressions_.emplace_back(is_expression ? std::optional(Regex(text)) : std::nullopt);
  // An expression that cannot be read here may well match in Python, so it is tried on every name.
  const bool unreadable = expression && !expression->matches_start("");
  patterns_.push_back({unreadable ? "" : text, is_expression ? regex : glob});
}

bool Exemptions::Patterns::match(const std::string& module) const {
  return std::ranges::any_of(index_.candidates(module), [&](size_t i) {
    if (expressions_[i]) return expressions_[i]->matches_start(module).value_or(true);
    const std::string text(patterns_[i].text);
    return contains(module, text) || matches_glob(module, text);
  });
}

}  // namespace unquant
