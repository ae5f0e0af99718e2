#include "core/finding.h"

#include <algorithm>

namespace unquant {
namespace {

constexpr size_t most_of_one_code = 100'000;

bool concerns_checkpoint(Topic topic) {
  return topic != Topic::usage && topic != Topic::environment;
}

int status_of(const Finding& finding, bool strict) {
  if (finding.allowed) return 0;
  const Topic topic = info(finding.code).topic;
  if (finding.severity != Severity::error) {
    return strict && finding.severity == Severity::warning && topic != Topic::environment ? 1 : 0;
  }
  if (concerns_checkpoint(topic)) return 1;
  return topic == Topic::usage ? 2 : 3;
}

}  // namespace

bool Policy::allows(Code code) const {
  if (!allowed.contains(code)) return false;
  if (severity(code) != Severity::error) return true;
  if (validating()) return concerns_checkpoint(info(code).topic);
  return code == Code::missing_scale || code == Code::zero_scale || code == Code::foreign_names ||
         code == Code::low_space;
}

Severity Policy::severity(Code code) const {
  const CodeInfo& about = info(code);
  const bool undecodable = code == Code::unsupported || code == Code::ambiguous_layout;
  if (purpose == Purpose::validate_deep && undecodable) return Severity::error;
  if (purpose == Purpose::describe &&
      (about.topic == Topic::files || about.topic == Topic::layout)) {
    return std::min(about.converting, Severity::warning);
  }
  return validating() ? about.validating : about.converting;
}

void Findings::add(Finding finding, Severity at_most) {
  finding.allowed = policy_.allows(finding.code);
  if (finding.allowed) at_most = std::min(at_most, Severity::warning);
  finding.severity = std::min(policy_.severity(finding.code), at_most);

  const std::lock_guard lock(mutex_);
  exit_status_ = std::max(exit_status_, status_of(finding, policy_.strict));
  const size_t count = ++counts_[static_cast<size_t>(finding.code)];
  if (count == most_of_one_code) finding.message += " (more like this are not listed)";
  if (count <= most_of_one_code) findings_.push_back(std::move(finding));
}

int Findings::exit_status() const {
  const std::lock_guard lock(mutex_);
  return exit_status_;
}

}  // namespace unquant
