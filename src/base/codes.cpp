#include "base/codes.h"

#include <array>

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

}  // namespace unquant
