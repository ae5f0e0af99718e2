#include "checkpoint/config_edit.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/json.h"
#include "core/json_text.h"
#include "core/text.h"

namespace unquant {
namespace {

/// Copies valid JSON from the input to the output, token by token.
class Editor {
 public:
  Editor(std::string_view text, const ConfigEdit& edit) : rest_(text), edit_(edit) {}

  std::string run() {
    if (rest_.starts_with(byte_order_mark)) out_ += take(byte_order_mark.size());
    out_ += take_space();
    copy_value();
    return out_.append(rest_);
  }

 private:
  std::string_view take(size_t length) {
    const std::string_view taken = rest_.substr(0, length);
    rest_.remove_prefix(taken.size());
    return taken;
  }
  std::string_view take_space() { return take(rest_.find_first_not_of(json_space)); }
  std::string_view take_token() { return take(json_token_end(rest_, 0)); }

  static std::string unquoted(std::string_view token) {
    if (!contains(token, "\\")) return std::string(token.substr(1, token.size() - 2));
    return std::string(Json::parse(std::string(token), {}).string());
  }

  void copy_value() {
    const std::string_view token = take_token();
    out_ += token;
    if (token == "{") copy_members();
    if (token == "[") copy_items();
  }

  void copy_items() {
    for (out_ += take_space(); rest_[0] != ']'; out_ += take_space()) copy_value();  // And commas.
    out_ += take(1);
  }

  /// A removed member goes with the space before it and with one comma.
  void copy_members() {
    bool any_kept = false;
    std::string_view before_comma;  // The space after the last member that was kept.
    std::string_view space = take_space();
    while (rest_[0] != '}') {
      const size_t start = out_.size();
      if (any_kept) out_.append(before_comma).append(",");
      out_ += space;
      const bool keep = copy_member();
      space = take_space();
      if (keep) {
        any_kept = true;
        before_comma = space;
      } else {
        out_.resize(start);
      }
      if (rest_[0] == ',') {
        take(1);
        space = take_space();
      }
    }
    out_.append(space).append(take(1));
  }

  /// Returns whether the member stays.
  bool copy_member() {
    const std::string_view token = take_token();
    const std::string key = unquoted(token);
    out_ += token;
    out_ += take_space();
    out_ += take(1);
    out_ += take_space();

    const bool names_type = is_one_of(key, {"dtype", "torch_dtype"});
    if (names_type && edit_.dtype && (rest_[0] == '"' || rest_.starts_with("null"))) {
      copy_type(take_token());
    } else {
      copy_value();
    }
    return !is_one_of(
        key, {"quantization_config", "compression_config", "quantization", "expert_dtype"});
  }

  void copy_type(std::string_view token) {
    const auto old = token[0] == '"' ? parse_output_type(unquoted(token)) : std::nullopt;
    if (edit_.keep_16_bit && old && dtype_bits(*old) == 16) {
      out_ += token;
    } else {
      out_ += fmt::format("\"{}\"", torch_name(*edit_.dtype));
    }
  }

  std::string_view rest_;
  const ConfigEdit& edit_;
  std::string out_;
};

}  // namespace

std::string edit_config(std::string_view text, const ConfigEdit& edit) {
  return Editor(text, edit).run();
}

}  // namespace unquant
