// What the program has to say about a checkpoint, and what that means for the exit status.
#pragma once

#include <fmt/format.h>

#include <exception>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "base/codes.h"

namespace unquant {

/// Where a finding applies; either part may be empty.
struct Location {
  std::string file{};
  std::string tensor{};
};

struct Finding {
  Code code;
  Location location;
  std::string message;  ///< Names the tensor but not the file, which reports put in front.
  Severity severity = Severity::error;
  bool allowed = false;  ///< Accepted with --allow.
  bool fatal = false;    ///< The source cannot be read on, so this is an error under any policy.
  bool mild = false;     ///< Most findings with its code are errors, but this one only warns.
  bool firm = false;  ///< Most findings with its code can be allowed in a conversion, but not this.
};

template <class... Args>
Finding make_finding(Code code, Location location, fmt::format_string<Args...> message,
                     Args&&... args) {
  return {code, std::move(location), fmt::format(message, std::forward<Args>(args)...)};
}

inline Finding mild_if(bool condition, Finding finding) {
  finding.mild = condition;
  return finding;
}

/// A finding that ends the work in hand.
class Error : public std::exception {
 public:
  explicit Error(Finding finding) : finding_(std::move(finding)) {}
  const char* what() const noexcept override { return finding_.message.c_str(); }
  const Finding& finding() const { return finding_; }

 private:
  Finding finding_;
};

/// For code that catches an `Error` to report it as the fault of one file and go on. Throws it
/// again if it is no such thing: a signal came, or the source is out of reach or has changed.
void rethrow_if_fatal(const Error& error);

template <class... Args>
[[noreturn]] void fail(Code code, Location location, fmt::format_string<Args...> message,
                       Args&&... args) {
  throw Error(make_finding(code, std::move(location), message, std::forward<Args>(args)...));
}

/// How a command weighs findings.
struct Policy {
  enum class Purpose : u8 { convert, compare, describe, validate, validate_deep, validate_release };

  Purpose purpose = Purpose::convert;
  bool strict = false;
  std::set<Code> allowed{};

  bool validating() const { return purpose >= Purpose::validate; }
  /// `inspect` and `diff` do not ask whether the model works, and are spared the reads that tell.
  bool judges_loading() const { return validating() || purpose == Purpose::convert; }
  bool allows(Code code) const;
  Severity severity(Code code) const;

  /// Whether a finding with this code lets the command succeed.
  bool tolerates(Code code) const;
};

/// Whether an output that was written in spite of this may have wrong values, or not load.
bool casts_doubt(Code code);

/// A file with more errors than this is garbage, and checking it stops.
inline constexpr size_t most_faults_in_a_file = 10'000;

/// Collects findings from any thread and gives each its severity. Past 100,000 of one code, they
/// count towards the exit status but are not kept.
class Findings {
 public:
  /// If `whole` is given, each finding is passed on to it as soon as it is added.
  explicit Findings(Policy policy = {}, Findings* whole = nullptr)
      : policy_(std::move(policy)), whole_(whole) {}

  void add(Finding finding, Severity at_most = Severity::error);

  template <class... Args>
  void add(Code code, Location location, fmt::format_string<Args...> message, Args&&... args) {
    add(make_finding(code, std::move(location), message, std::forward<Args>(args)...));
  }

  const Policy& policy() const { return policy_; }

  /// Not to be called while other threads add.
  const std::vector<Finding>& all() const { return findings_; }

  /// A copy of the findings from position `first` on, while other threads may add.
  std::vector<Finding> from(size_t first) const;

  /// Leaves out the findings that are allowed. Not to be called while other threads add.
  u64 count(Severity severity) const;

  int exit_status() const;
  bool failed() const { return exit_status() != 0; }

 private:
  Policy policy_;
  Findings* whole_;
  mutable std::mutex mutex_;
  std::vector<Finding> findings_;
  std::vector<size_t> counts_ = std::vector<size_t>(all_codes().size());
  int exit_status_ = 0;
};

/// Returns what `read` does. If that throws an `Error` that is the fault of one file, adds it to
/// `findings` and returns an empty result.
auto reporting_errors(Findings& findings, const auto& read) -> decltype(read()) {
  try {
    return read();
  } catch (const Error& error) {
    rethrow_if_fatal(error);
    findings.add(error.finding());
    return {};
  }
}

}  // namespace unquant
