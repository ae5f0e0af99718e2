#include "base/finding.h"

#include <algorithm>
#include <array>

#include "base/text.h"

namespace unquant {
namespace {

#define UNQUANT_ROW(identifier, name, topic, converting, validating) \
  CodeInfo{Code::identifier, name, Topic::topic, Severity::converting, Severity::validating},
constexpr std::array table{UNQUANT_CODES(UNQUANT_ROW)};
#undef UNQUANT_ROW

}  // namespace

std::span<const CodeInfo> all_codes() { return table; }

const CodeInfo& info(Code code) { return table[static_cast<size_t>(code)]; }

std::string_view severity_name(Severity severity) {
  if (severity == Severity::error) return "error";
  return severity == Severity::warning ? "warning" : "note";
}

namespace {

constexpr size_t most_of_one_code = 100'000;

bool concerns_checkpoint(Topic topic) {
  return topic != Topic::usage && topic != Topic::environment;
}

bool is_any(Code code, std::initializer_list<Code> codes) {
  return std::ranges::count(codes, code) > 0;
}

/// These would break a user of the checkpoint, though they are not certain enough to be errors in
/// everyday use.
bool stops_release(Code code) {
  return is_any(
      code, {Code::unknown_option, Code::unstated_layout, Code::missing_lm_head, Code::broken_link,
             Code::missing_format, Code::zero_tail, Code::missing_activation_scale,
             Code::unlisted_dense_layer, Code::undeclared_quantization, Code::foreign_names,
             Code::missing_processor, Code::ignored_quantized_layer});
}

/// These keep a model from loading as it should, but its tensors can still be read and compared.
bool concerns_loading(Code code) {
  return is_any(
      code, {Code::layer_count, Code::missing_layer, Code::incomplete_layer, Code::config_shape,
             Code::tied_head, Code::missing_lm_head, Code::wrapper_prefix, Code::empty_weight,
             Code::zero_tail, Code::broken_link, Code::bad_side_file, Code::mixed_stems,
             Code::unmerged_weights, Code::token_range, Code::missing_weight, Code::bad_setting});
}

/// The errors in spite of which a conversion can be written, if the user insists.
bool can_be_written_past(Code code) {
  return concerns_loading(code) ||
         is_any(code,
                {Code::missing_scale, Code::zero_scale, Code::foreign_names, Code::low_space,
                 Code::expert_count, Code::missing_expert, Code::unknown_option,
                 Code::unstated_layout, Code::like_mismatch, Code::update_lost, Code::copied_scales,
                 Code::bad_activation_scale, Code::unknown_architecture});
}

int status_of(const Finding& finding, const Policy& policy) {
  if (finding.allowed || finding.severity == Severity::note) return 0;
  const Topic topic = info(finding.code).topic;
  if (finding.severity == Severity::warning)
    return policy.strict && !(policy.validating() && topic == Topic::environment) ? 1 : 0;
  if (concerns_checkpoint(topic)) return 1;
  return topic == Topic::usage ? 2 : 3;
}

}  // namespace

void rethrow_if_fatal(const Error& error) {
  const Finding& finding = error.finding();
  if (finding.fatal || is_any(finding.code, {Code::interrupted, Code::source_changed}))
    throw Error(finding);
}

bool Policy::allows(Code code) const {
  if (!allowed.contains(code)) return false;
  if (severity(code) != Severity::error) return true;
  if (validating()) return concerns_checkpoint(info(code).topic);
  return can_be_written_past(code);
}

Severity Policy::severity(Code code) const {
  const CodeInfo& about = info(code);
  const bool undecodable = code == Code::unsupported || code == Code::ambiguous_layout;
  if (purpose == Purpose::validate_deep && undecodable) return Severity::error;
  if (purpose == Purpose::validate_release && (undecodable || stops_release(code)))
    return Severity::error;
  if (purpose == Purpose::compare && concerns_loading(code)) return Severity::warning;
  if (purpose == Purpose::describe && about.validating == Severity::note) return Severity::note;
  if (purpose == Purpose::describe &&
      (about.topic == Topic::files || about.topic == Topic::layout)) {
    return std::min(about.converting, Severity::warning);
  }
  return validating() ? about.validating : about.converting;
}

bool Policy::tolerates(Code code) const {
  return status_of({code, {}, {}, severity(code), allows(code)}, *this) == 0;
}

bool casts_doubt(Code code) {
  return (can_be_written_past(code) && !is_any(code, {Code::low_space, Code::copied_scales})) ||
         is_any(code,
                {Code::unscaled_fp8, Code::out_of_range, Code::non_finite, Code::relaxed_shard});
}

void Findings::add(Finding finding, Severity at_most) {
  const bool gate_fails_it =
      policy_.purpose == Policy::Purpose::validate_release && stops_release(finding.code);
  if (finding.mild && !gate_fails_it) at_most = std::min(at_most, Severity::warning);
  const bool can_be_allowed = policy_.validating() || !finding.firm;
  finding.allowed = (can_be_allowed && policy_.allows(finding.code)) ||
                    (at_most == Severity::warning && policy_.allowed.contains(finding.code));
  if (finding.allowed) at_most = std::min(at_most, Severity::warning);
  finding.severity = std::min(policy_.severity(finding.code), at_most);
  if (finding.fatal) {
    finding.allowed = false;
    finding.severity = Severity::error;
  }

  if (finding.severity == Severity::error && !policy_.validating() && !finding.firm &&
      !finding.fatal && can_be_written_past(finding.code) && !contains(finding.message, "--allow "))
    finding.message +=
        fmt::format("; to go on regardless, pass --allow {}", info(finding.code).name);

  const int status = status_of(finding, policy_);
  // `validate --strict` fails on warnings but still calls them that.
  if (status != 0 && !policy_.validating()) finding.severity = Severity::error;

  const std::lock_guard lock(mutex_);
  exit_status_ = std::max(exit_status_, status);
  const size_t count = ++counts_[static_cast<size_t>(finding.code)];
  if (count == most_of_one_code) finding.message += " (more like this are not listed)";
  if (count > most_of_one_code) return;
  if (whole_) whole_->add(finding, finding.severity);
  findings_.push_back(std::move(finding));
}

std::vector<Finding> Findings::from(size_t first) const {
  const std::lock_guard lock(mutex_);
  return {findings_.begin() + static_cast<std::ptrdiff_t>(first), findings_.end()};
}

u64 Findings::count(Severity severity) const {
  return static_cast<u64>(std::ranges::count_if(findings_, [&](const Finding& finding) {
    return finding.severity == severity && !finding.allowed;
  }));
}

int Findings::exit_status() const {
  const std::lock_guard lock(mutex_);
  return exit_status_;
}

}  // namespace unquant
