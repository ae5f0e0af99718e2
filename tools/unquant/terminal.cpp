#include "terminal.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/text.h"

namespace unquant::cli {
namespace {

/// Counts characters, less the codes that colour them.
size_t width_of(std::string_view text) {
  size_t width = 0;
  bool in_code = false;
  for (const char c : text) {
    in_code |= c == '\x1b';
    if (!in_code && (c & 0xC0) != 0x80) ++width;
    in_code &= c != 'm';
  }
  return width;
}

/// The length of the spaces and the word that `text` starts with. A quotation is one word.
size_t word_length(std::string_view text) {
  size_t end = std::min(text.find_first_not_of(' '), text.size());
  if (text.substr(end).starts_with('\'')) {
    if (const size_t close = text.find('\'', end + 1); close != std::string_view::npos) end = close;
  }
  return std::min(text.find(' ', end), text.size());
}

size_t hanging_indent(std::string_view line, size_t width) {
  const size_t margin = std::min(line.find_first_not_of(' '), line.size());
  const size_t gap = line.rfind("  ");
  const bool has_columns = gap != std::string_view::npos && gap > margin;
  const size_t column = has_columns ? width_of(line.substr(0, gap)) + 2 : width;
  return column <= width / 2 ? column : margin + 2;
}

std::string wrapped_line(std::string_view line, size_t width) {
  const size_t indent = hanging_indent(line, width);
  std::string text;
  for (size_t used = 0; !line.empty();) {
    std::string_view word = line.substr(0, word_length(line));
    line.remove_prefix(word.size());
    if (used > indent && used + width_of(word) > width) {
      word.remove_prefix(std::min(word.find_first_not_of(' '), word.size()));
      text += '\n' + std::string(indent, ' ');
      used = indent;
    }
    text += word;
    used += width_of(word);
  }
  return text;
}

}  // namespace

bool is_terminal(std::FILE* stream) {
  const char* kind = std::getenv("TERM");
  return isatty(fileno(stream)) == 1 && !(kind && std::string_view(kind) == "dumb");
}

std::optional<size_t> terminal_width(std::FILE* stream) {
  if (!is_terminal(stream)) return std::nullopt;
  winsize window{};
  return ioctl(fileno(stream), TIOCGWINSZ, &window) == 0 && window.ws_col > 0 ? window.ws_col : 80;
}

std::string wrapped(std::string_view text, std::optional<size_t> width) {
  if (!width) return std::string(text);
  std::vector<std::string> lines;
  for (const std::string_view line : split(text, '\n')) lines.push_back(wrapped_line(line, *width));
  return join(lines, "\n");
}

std::string severity_label(Severity severity, std::FILE* stream) {
  const char* no_colour = std::getenv("NO_COLOR");
  if (!is_terminal(stream) || (no_colour && *no_colour != '\0'))
    return std::string(severity_name(severity));
  const int colour = severity == Severity::error ? 31 : severity == Severity::warning ? 33 : 36;
  return fmt::format("\x1b[1;{}m{}\x1b[0m", colour, severity_name(severity));
}

std::string human_duration(double seconds) {
  if (seconds < 60) return fmt::format("{:.{}f} s", seconds, seconds < 10 ? 2 : 0);
  const auto whole = static_cast<u64>(std::min(seconds, 1e9));
  if (whole < 3600) return fmt::format("{} min {:02} s", whole / 60, whole % 60);
  return fmt::format("{} h {:02} min", whole / 3600, whole / 60 % 60);
}

std::string human_count(u64 count) {
  const auto value = static_cast<double>(count);
  if (value >= 999.5e9) return fmt::format("{:.3g} T", value / 1e12);
  if (value >= 999.5e6) return fmt::format("{:.3g} B", value / 1e9);
  return value >= 1e6 ? fmt::format("{:.3g} M", value / 1e6) : with_commas(count);
}

void Table::add(std::vector<std::string> cells) {
  for (std::string& cell : cells) cell = printable(cell);
  rows_.push_back(std::move(cells));
}

std::string Table::text(std::string_view indent) const {
  constexpr size_t widest = 100;  // One absurd name must not pad every other row.
  std::vector<size_t> widths(alignments_.size());
  for (const auto& row : rows_) {
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], std::min(width_of(row[i]), widest));
  }
  std::string text;
  for (const auto& row : rows_) {
    text += indent;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - std::min(width_of(row[i]), widths[i]), ' ');
      text += alignments_[i] == 'r' ? padding + row[i] : row[i] + padding;
      text += "  ";
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

}  // namespace unquant::cli
