#include "checkpoint/side_faults.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"

namespace unquant {
namespace {

class TemplateScanner {
 public:
  explicit TemplateScanner(std::string_view text) : text_(text) {}

  std::optional<std::string> run() {
    while ((at_ = text_.find('{', at_)) != std::string_view::npos) {
      const std::string_view opening = text_.substr(at_, 2);
      const size_t start = at_;
      if (!is_one_of(opening, {"{%", "{{", "{#"})) {
        ++at_;
        continue;
      }
      const auto inside =
          opening == "{#" ? take_comment() : take_tag(opening == "{%" ? "%}" : "}}");
      if (!inside) return fmt::format("the {} on line {} is never closed", opening, line_of(start));
      if (auto fault = opening == "{%" ? enter(*inside, start) : std::nullopt) return fault;
      if (opening == "{{" && is_of_go(*inside))
        return fmt::format("line {} is in Go's syntax, as Ollama has it, and not in Jinja's",
                           line_of(start));
    }
    if (open_.empty()) return std::nullopt;
    const auto& [name, start] = open_.back();
    return fmt::format("the {0} on line {1} has no end{0}", name, line_of(start));
  }

 private:
  struct Block {
    std::string_view name;
    size_t start;
  };

  size_t line_of(size_t at) const {
    return 1 + static_cast<size_t>(std::ranges::count(text_.substr(0, at), '\n'));
  }

  std::optional<std::string_view> take_comment() {
    const size_t end = text_.find("#}", at_ + 2);
    if (end == std::string_view::npos) return std::nullopt;
    at_ = end + 2;
    return "";
  }

  /// A tag does not end inside a string or inside brackets.
  std::optional<std::string_view> take_tag(std::string_view closing) {
    const size_t begin = at_ + 2;
    char quote_mark = 0;
    int depth = 0;
    for (at_ = begin; at_ < text_.size(); ++at_) {
      const char c = text_[at_];
      if (quote_mark != 0) {
        if (c == '\\') ++at_;
        if (c == quote_mark) quote_mark = 0;
      } else if (depth == 0 && text_.substr(at_).starts_with(closing)) {
        at_ += 2;
        return text_.substr(begin, at_ - 2 - begin);
      } else if (c == '"' || c == '\'') {
        quote_mark = c;
      } else if (c == '(' || c == '[' || c == '{') {
        ++depth;
      } else if ((c == ')' || c == ']' || c == '}') && --depth < 0) {
        break;
      }
    }
    return std::nullopt;
  }

  /// What a tag holds after the spaces, and the signs that control them.
  static std::string_view body_of(std::string_view tag) {
    return tag.substr(std::min(tag.find_first_not_of("-+ \t\r\n"), tag.size()));
  }

  static std::string_view first_word(std::string_view tag) {
    tag = body_of(tag);
    return tag.substr(0, tag.find_first_not_of("abcdefghijklmnopqrstuvwxyz_"));
  }

  static bool is_of_go(std::string_view expression) {
    return starts_with_any(body_of(expression), {".", "$", "if .", "range .", "range $"});
  }

  std::optional<std::string> enter(std::string_view tag, size_t start) {
    const std::string_view word = first_word(tag);
    const std::string_view innermost = open_.empty() ? "" : open_.back().name;
    // `{% set x = 1 %}` stands alone, and `{% set x | filter(a=1) %}` takes the text that follows.
    const bool sets_text = word == "set" && !contains(tag.substr(0, tag.find('|')), "=");
    if (sets_text || is_one_of(word, {"for", "if", "macro", "call", "filter", "with", "block",
                                      "raw", "autoescape", "generation"})) {
      open_.push_back({word, start});
      if (word == "raw") skip_to_endraw();
      return std::nullopt;
    }
    if (is_one_of(word, {"elseif", "elsif"}) || body_of(tag).starts_with("else if"))
      return fmt::format("line {} misspells elif", line_of(start));
    const bool fits = word == "elif"   ? innermost == "if"
                      : word == "else" ? is_one_of(innermost, {"if", "for"})
                                       : !word.starts_with("end") ||
                                             (!open_.empty() && word.substr(3) == innermost);
    if (!fits) {
      return fmt::format("the {} on line {} {}", word, line_of(start),
                         open_.empty() ? "belongs to no block"
                                       : fmt::format("does not fit the {} on line {}", innermost,
                                                     line_of(open_.back().start)));
    }
    if (word.starts_with("end")) open_.pop_back();
    return std::nullopt;
  }

  void skip_to_endraw() {
    while ((at_ = text_.find("{%", at_)) != std::string_view::npos &&
           first_word(text_.substr(at_ + 2)) != "endraw")
      at_ += 2;
  }

  std::string_view text_;
  size_t at_ = 0;
  std::vector<Block> open_;
};

}  // namespace

bool is_error_page(std::string_view start) {
  constexpr size_t longest_opening = 30;
  return starts_with_any(
      lowercase(without_leading_space(start).substr(0, longest_opening)),
      {"<!doctype html", "<html", "<?xml", R"({"error":")", R"({"error": ")", "entry not found",
       "repository not found", "invalid username", "access to model ", "404: not found"});
}

/// transformers looks for lines such as `from .configuration_x import X`, wherever they stand.
std::vector<std::string_view> relative_imports(std::string_view code) {
  std::vector<std::string_view> modules;
  for (const std::string_view line : split(code, '\n')) {
    if (!trimmed(line).starts_with("from .")) continue;
    const auto words = split(trimmed(line), ' ');
    if (words.size() < 3 || !words[2].starts_with("import")) continue;
    const std::string_view module = words[1].substr(1);
    if (!module.empty() && !contains_any(module, {".", "/"})) modules.push_back(module);
  }
  return modules;
}

std::optional<std::string> find_template_fault(std::string_view text) {
  return TemplateScanner(text).run();
}

}  // namespace unquant
