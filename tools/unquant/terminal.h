// Text for people: colour, tables and durations.
#pragma once

#include <cstdio>
#include <optional>
#include <string>
#include <vector>

#include "base/codes.h"

namespace unquant::cli {

bool is_terminal(std::FILE* stream);

/// The width of the terminal that `stream` is. For a file or a pipe, text is never wrapped.
std::optional<size_t> terminal_width(std::FILE* stream);

/// Breaks lines that are wider than `width` at spaces. What is carried over is indented like its
/// line's last column, if that leaves it room. Quoted text stays whole, so that it can be copied.
std::string wrapped(std::string_view text, std::optional<size_t> width);

/// The severity's name, in colour if `stream` is a terminal and NO_COLOR is unset.
std::string severity_label(Severity severity, std::FILE* stream);

/// "0.31 s", "4 min 05 s", "2 h 10 min"
std::string human_duration(double seconds);

/// "671 B", "1.24 M"
std::string human_count(u64 count);

class Table {
 public:
  /// One letter for each column: 'l' or 'r'.
  explicit Table(std::string_view alignments) : alignments_(alignments) {}

  /// Control characters in the cells are escaped.
  void add(std::vector<std::string> cells);
  std::string text(std::string_view indent = "") const;

 private:
  std::string_view alignments_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace unquant::cli
