#include "model/renaming.h"

#include "core/text.h"

namespace unquant {

std::optional<std::string> RenameRule::apply(std::string_view name) const {
  const std::vector<std::string_view> wanted = split(from, '*');
  if (wanted.size() == 1) return name == from ? std::optional(to) : std::nullopt;
  const size_t ends = wanted.front().size() + wanted.back().size();
  if (name.size() < ends || !name.starts_with(wanted.front()) || !name.ends_with(wanted.back()))
    return std::nullopt;

  const std::vector<std::string_view> given = split(to, '*');
  std::string_view rest = name.substr(wanted.front().size(), name.size() - ends);
  std::string result(given.front());
  for (size_t i = 1; i + 1 < wanted.size(); ++i) {
    const size_t at = rest.find(wanted[i]);
    if (at == std::string_view::npos) return std::nullopt;
    result.append(rest.substr(0, at)).append(given[i]);
    rest.remove_prefix(at + wanted[i].size());
  }
  return result.append(rest).append(given.back());
}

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

}  // namespace unquant
