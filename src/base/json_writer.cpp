#include "base/json_writer.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/text.h"

namespace unquant {

JsonWriter& JsonWriter::key(std::string_view name) {
  value(name);
  text_ += style_ == Style::indented ? ": " : ":";
  after_key_ = true;
  return *this;
}

void JsonWriter::value(std::string_view text) {
  literal("\"");
  const auto is_plain = [](char c) { return c >= ' ' && c < 0x7F && c != '"' && c != '\\'; };
  while (true) {
    const auto plain = static_cast<size_t>(std::ranges::find_if_not(text, is_plain) - text.begin());
    text_ += text.substr(0, plain);
    text.remove_prefix(plain);
    if (text.empty()) break;
    const auto lead = static_cast<u8>(text[0]);
    const size_t length = lead < 0x80 ? 1 : utf8_length(text);
    const bool c1_control = length == 2 && lead == 0xC2 && static_cast<u8>(text[1]) < 0xA0;
    if (length == 0) {
      text_ += "\\ufffd";
    } else if (lead < 0x20 || lead == 0x7F || c1_control) {
      text_ += fmt::format("\\u{:04x}", static_cast<u8>(text[length - 1]));
    } else {
      if (lead == '"' || lead == '\\') text_ += '\\';
      for (size_t i = 0; i < length; ++i) text_ += text[i];
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  text_ += '"';
}

void JsonWriter::value(double number) {
  literal(std::isfinite(number) ? fmt::format("{}", number) : "null");
}

void JsonWriter::value(std::span<const u64> numbers) {
  array([&] {
    for (const u64 number : numbers) value(number);
  });
}

void JsonWriter::value(std::span<const std::string> texts) {
  array([&] {
    for (const std::string& text : texts) value(text);
  });
}

void JsonWriter::literal(std::string_view text) {
  if (!after_key_ && depth_ > 0) {
    if (!container_empty_) text_ += ',';
    new_line();
  }
  after_key_ = container_empty_ = false;
  text_ += text;
}

void JsonWriter::open(char bracket) {
  literal({&bracket, 1});
  ++depth_;
  container_empty_ = true;
}

void JsonWriter::close(char bracket) {
  --depth_;
  if (!container_empty_) new_line();
  text_ += bracket;
  container_empty_ = false;
}

void JsonWriter::new_line() {
  if (style_ == Style::indented) text_.append("\n").append(2 * depth_, ' ');
}

}  // namespace unquant
