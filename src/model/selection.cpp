#include "model/selection.h"

#include <algorithm>
#include <map>
#include <set>

namespace unquant {
namespace {

/// Some saves of Qwen3.5 repeat this component.
constexpr std::string_view nested_tower = "language_model.language_model.";

/// A quick test that spares nearly every healthy name a closer look.
bool may_be_wrapped(std::string_view name) {
  for (size_t at = name.find('_'); at != std::string_view::npos; at = name.find('_', at + 1)) {
    if (at == 0 || name[at - 1] == '.' || name.substr(at).starts_with("_model.language_model."))
      return true;
  }
  return false;
}

size_t count_nested_towers(std::string_view name) {
  size_t count = 0;
  for (size_t at = name.find(nested_tower); at != std::string_view::npos;
       at = name.find(nested_tower, at + 1))
    ++count;
  return count;
}

}  // namespace

void Renamer::rename(std::string& name) {
  for (size_t i = 0; i < rules_.size(); ++i) {
    if (auto result = rules_[i].apply(name)) {
      name = std::move(*result);
      used_[i] = true;
    }
  }
}

std::string Renamer::renamed(std::string name) const {
  for (const RenameRule& rule : rules_) name = rule.apply(name).value_or(name);
  return name;
}

void Renamer::report_unused(Findings& findings) const {
  for (size_t i = 0; i < rules_.size(); ++i) {
    if (used_[i]) continue;
    findings.add(Code::no_match, {},
                 "--rename {} matches no whole name; 'unquant inspect --modules' lists them",
                 quote(rules_[i].from));
  }
}

bool is_wrapper_name(std::string_view component) {
  return is_one_of(component, {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module",
                               "_forward_module"});
}

Wrapping find_wrapping(std::span<const OutputTensor> tensors) {
  Wrapping wrapping;
  std::map<std::string_view, size_t> inside;  // Each wrapper's highest count in one name.
  std::set<std::string_view> in_front;
  size_t nested = 0;
  for (const OutputTensor& tensor : tensors) {
    if (!may_be_wrapped(tensor.name)) continue;
    const auto components = split(module_of(tensor.name), '.');
    for (const std::string_view wrapper : components) {
      if (!is_wrapper_name(wrapper)) continue;
      const auto count =
          static_cast<size_t>(std::count(components.begin() + 1, components.end(), wrapper));
      if (count > 0) inside[wrapper] = std::max(inside[wrapper], count);
      if (components.front() == wrapper) in_front.insert(wrapper);
    }
    nested = std::max(nested, count_nested_towers(tensor.name));
    if (wrapping.example.tensor.empty() && (nested > 0 || !inside.empty() || !in_front.empty()))
      wrapping.example = tensor.location();
  }
  for (const std::string_view prefix : {"module.", "base_model.model."}) {
    const auto has_it = [&](const OutputTensor& tensor) { return tensor.name.starts_with(prefix); };
    if (tensors.empty() || !std::ranges::all_of(tensors, has_it)) continue;
    in_front.insert(prefix.substr(0, prefix.size() - 1));
    wrapping.example = tensors.front().location();
  }

  std::vector<RenameRule>& rules = wrapping.rules;
  for (const auto& [wrapper, count] : inside)
    rules.insert(rules.end(), count, {fmt::format("*.{}.*", wrapper), "*.*"});
  for (const std::string_view wrapper : in_front)
    rules.push_back({fmt::format("{}.*", wrapper), "*"});
  rules.insert(rules.end(), nested, {fmt::format("*{}*", nested_tower), "*language_model.*"});
  // Saves that repeat `language_model` also move the vision tower into the language model.
  const auto is_moved = [](const OutputTensor& tensor) {
    return contains(tensor.name, "language_model.visual.");
  };
  if (nested > 0 && std::ranges::any_of(tensors, is_moved))
    rules.push_back({"*language_model.visual.*", "*visual.*"});
  return wrapping;
}

Globs::Globs(std::vector<std::string> patterns)
    : patterns_(std::move(patterns)), used_(patterns_.size()) {}

bool Globs::match(const std::string& name, const std::string& qualified_name) {
  bool any = false;
  for (size_t i = 0; i < patterns_.size(); ++i) {
    const auto matches = [&](const std::string& text) {
      return patterns_[i] == text || matches_glob(text, patterns_[i]);
    };
    if (matches(name) || (qualified_name != name && matches(qualified_name))) any = used_[i] = true;
  }
  return any;
}

void Globs::report_unused(std::string_view flag, Code code, Findings& findings) const {
  for (size_t i = 0; i < patterns_.size(); ++i) {
    if (used_[i]) continue;
    findings.add(code, {}, "{} {} matches no tensor; 'unquant inspect --modules' lists their names",
                 flag, quote(patterns_[i]));
  }
}

bool Selection::selects(const std::string& name, const std::string& qualified_name) {
  const bool included = include_.empty() || include_.match(name, qualified_name);
  return !exclude_.match(name, qualified_name) && included;
}

void Selection::report_unused(Findings& findings) const {
  include_.report_unused("--include", Code::no_match, findings);
  exclude_.report_unused("--exclude", Code::unused_glob, findings);
}

}  // namespace unquant
