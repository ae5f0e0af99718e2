#include "model/selection.h"

#include "base/text.h"

namespace unquant {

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
