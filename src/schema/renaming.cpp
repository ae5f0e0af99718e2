#include "schema/renaming.h"

#include <algorithm>
#include <array>

namespace unquant {
namespace {

ConversionStep step_from(std::span<const Json> words) {
  constexpr std::array<std::string_view, 6> actions{"stack",     "join",   "cut",
                                                    "transpose", "orient", "reorder"};
  const auto axis = [&](size_t i) {
    return i < words.size() ? static_cast<i64>(words[i].number().value_or(0)) : 0;
  };
  const auto action = std::ranges::find(actions, words.front().string()) - actions.begin();
  return {static_cast<ConversionStep::Action>(action), axis(1), axis(2)};
}

std::string with_dot(std::string_view path) { return path.empty() ? "" : std::string(path) + '.'; }

/// `text` with the first `from` in it replaced.
std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
  const size_t at = text.find(from);
  if (at == std::string_view::npos) return std::string(text);
  return std::string(text.substr(0, at)).append(to).append(text.substr(at + from.size()));
}

}  // namespace

RenamingRule::RenamingRule(const Json& rule, std::optional<std::string> module,
                           std::string_view prefix)
    : pattern_(rule["pattern"].string()), scopes_{""} {
  for (const Json& step : rule["steps"].items()) steps.push_back(step_from(step.items()));
  for (const Json& group : rule["groups"].items()) groups_.push_back(group.count().value_or(0));
  for (const Json& target : rule["targets"].items()) targets_.push_back(target.string());
  if (module) scopes_ = {with_dot(prefix) + with_dot(*module), with_dot(*module)};
}

std::optional<size_t> RenamingRule::apply(std::string& name) const {
  const auto scope = std::ranges::find_if(
      scopes_, [&](const std::string& each) { return name.starts_with(each); });
  if (scope == scopes_.end()) return std::nullopt;
  const std::string_view rest = std::string_view(name).substr(scope->size());
  const std::vector<std::optional<std::string_view>> found = pattern_.search(rest);
  const auto source = std::ranges::find_if(
      groups_, [&](size_t group) { return group < found.size() && found[group]; });
  if (source == groups_.end()) return std::nullopt;

  const std::string_view captured =
      *source + 1 < found.size() ? found[*source + 1].value_or("") : "";
  name = *scope + replaced(rest, *found.front(), replaced(targets_.front(), "\\1", captured));
  return static_cast<size_t>(source - groups_.begin());
}

std::vector<std::string> RenamingRule::targets_beside(std::string_view first) const {
  std::vector<std::string> names;
  names.reserve(targets_.size());
  for (const std::string_view target : targets_)
    names.push_back(replaced(first, targets_.front(), target));
  return names;
}

bool RenamingRule::does(ConversionStep::Action action) const {
  return std::ranges::count(steps, action, &ConversionStep::action) > 0;
}

}  // namespace unquant
