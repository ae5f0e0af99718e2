#include "core/regex.h"

#include <string>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

namespace unquant {

namespace {

/// Python reads `{,2}` and `{,}` as repeats from zero. PCRE2 reads them as text.
std::string with_lower_bounds(std::string_view pattern) {
  std::string result;
  bool in_class = false;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const char c = pattern[i];
    result += c;
    if (c == '\\' && i + 1 < pattern.size()) {
      result += pattern[++i];
    } else if (c == '[' || c == ']') {
      in_class = c == '[';
    } else if (!in_class && pattern.substr(i).starts_with("{,")) {
      const size_t end = pattern.find_first_not_of("0123456789", i + 2);
      if (end != std::string_view::npos && pattern[end] == '}') result += '0';
    }
  }
  return result;
}

}  // namespace

struct Regex::Compiled {
  std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> code{nullptr, pcre2_code_free};
  std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  std::unique_ptr<pcre2_match_context, void (*)(pcre2_match_context*)> limits{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

Regex::Regex(std::string_view python_pattern) : compiled_(std::make_shared<Compiled>()) {
  const std::string pattern = with_lower_bounds(python_pattern);

  // A module's name has about a hundred characters, and no honest pattern needs more steps for it.
  constexpr unsigned most_steps = 100'000;
  int error = 0;
  PCRE2_SIZE offset = 0;
  compiled_->code.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                                      PCRE2_ANCHORED, &error, &offset, nullptr));
  if (!compiled_->match || !compiled_->limits) throw std::bad_alloc();
  pcre2_set_match_limit(compiled_->limits.get(), most_steps);
}

std::optional<bool> Regex::matches_start(std::string_view text) const {
  if (!compiled_->code) return std::nullopt;
  const int result =
      pcre2_match(compiled_->code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), 0,
                  0, compiled_->match.get(), compiled_->limits.get());
  if (result < 0 && result != PCRE2_ERROR_NOMATCH) return std::nullopt;
  return result >= 0;
}

}  // namespace unquant
