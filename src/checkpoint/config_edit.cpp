#include "checkpoint/config_edit.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "base/json.h"
#include "base/json_text.h"
#include "base/json_writer.h"
#include "base/text.h"

namespace unquant {
namespace {

std::string unquoted(std::string_view token) {
  if (!contains(token, "\\")) return std::string(token.substr(1, token.size() - 2));
  return std::string(Json::parse(std::string(token), {}).string());
}

bool names_float_type(std::string name) {
  name = lowercase(last_component(name));  // Some write "torch.float16".
  return name.starts_with("float") || name.starts_with("fp") || name == "double" ||
         parse_output_type(name);
}

/// The offsets of the objects that have a `model_type`, which may come after the keys to edit.
std::unordered_set<size_t> find_typed_objects(std::string_view text) {
  std::unordered_set<size_t> typed;
  std::vector<size_t> open;
  std::string_view last_string;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
    end = json_token_end(text, begin);
    if (text[begin] == '{') open.push_back(begin);
    if (text[begin] == '}') open.pop_back();
    if (text[begin] == '"') last_string = text.substr(begin, end - begin);
    if (text[begin] == ':' && unquoted(last_string) == "model_type") typed.insert(open.back());
  }
  return typed;
}

/// Copies valid JSON from the input to the output, token by token.
class Editor {
 public:
  Editor(std::string_view text, const ConfigEdit& edit)
      : size_(text.size()), rest_(text), edit_(edit), typed_(find_typed_objects(text)) {}

  std::string run() {
    if (rest_.starts_with(byte_order_mark)) take(byte_order_mark.size());
    out_.reserve(size_);
    out_ += take_space();
    copy_value(true);
    out_ += rest_;
    return std::move(out_);
  }

 private:
  std::string_view take(size_t length) {
    const std::string_view taken = rest_.substr(0, length);
    rest_.remove_prefix(taken.size());
    return taken;
  }
  std::string_view take_space() {
    return take(
        static_cast<size_t>(std::ranges::find_if_not(rest_, is_json_space) - rest_.begin()));
  }
  std::string_view take_token() { return take(json_token_end(rest_, 0)); }

  void copy_value(bool is_model_config) {
    const size_t offset = size_ - rest_.size();
    const std::string_view token = take_token();
    out_ += token;
    if (token[0] == '{') copy_members(is_model_config || typed_.contains(offset));
    if (token[0] == '[') copy_items();
  }

  void copy_items() {
    // A comma is copied as if it were a value.
    for (out_ += take_space(); rest_[0] != ']'; out_ += take_space()) copy_value(false);
    out_ += take(1);
  }

  /// A removed member goes with the space before it and with one comma.
  void copy_members(bool is_model_config) {
    bool any_kept = false;
    std::string_view before_comma;  // The space after the last member that was kept.
    std::string_view space = take_space();
    while (rest_[0] != '}') {
      const size_t start = out_.size();
      if (any_kept) out_.append(before_comma).append(",");
      out_ += space;
      const bool keep = copy_member(is_model_config);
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
  bool copy_member(bool in_model_config) {
    const std::string_view token = take_token();
    const std::string key = unquoted(token);
    out_ += token;
    out_ += take_space();
    out_ += take(1);
    out_ += take_space();

    // Recognition reads a `quantization_config` under a wrapper of any name, so it goes there too.
    const bool describes_quantization = key == "quantization_config" && rest_[0] == '{';
    if (in_model_config && edit_.dtype && rest_[0] == '"' &&
        is_one_of(key, {"dtype", "torch_dtype"})) {
      copy_type(take_token());
    } else {
      copy_value(key.ends_with("_config"));
    }
    const bool removed =
        is_one_of(key, {"quantization_config", "compression_config", "quantization"}) ||
        std::ranges::count(edit_.removed_keys, key) > 0;
    return !describes_quantization && !(in_model_config && removed);
  }

  void copy_type(std::string_view token) {
    const std::string name = unquoted(token);
    const auto old = parse_output_type(name);
    if (!names_float_type(name) || (edit_.keep_16_bit && old && dtype_bits(*old) == 16)) {
      out_ += token;
    } else {
      out_ += fmt::format("\"{}\"", torch_name(*edit_.dtype));
    }
  }

  size_t size_;
  std::string_view rest_;
  const ConfigEdit& edit_;
  std::unordered_set<size_t> typed_;
  std::string out_;
};

}  // namespace

std::string edit_config(std::string_view text, const ConfigEdit& edit) {
  return Editor(text, edit).run();
}

ConfigMembers::ConfigMembers(std::string_view text) {
  size_t depth = 0;
  std::string_view key;
  std::string value;
  bool in_value = false;
  for (size_t begin = text.find('{'), end = 0; begin < text.size(); begin = end) {
    end = json_token_end(text, begin);
    const std::string_view token = text.substr(begin, end - begin);
    if (is_json_space(token[0])) continue;
    if (token == "}" || token == "]") --depth;
    if (depth == 0 || (depth == 1 && token == ",")) {
      if (std::exchange(in_value, false))
        members_.emplace_back(unquoted(key), std::exchange(value, {}));
    } else if (in_value) {
      value.append(token).append(token == "," || token == ":" ? " " : "");
    } else if (token == ":") {
      in_value = true;
    } else {
      key = token;
    }
    if (token == "{" || token == "[") ++depth;
  }
}

std::string ConfigMembers::value_of(std::string_view key) const {
  // Of two equal keys the last wins, as in Python.
  const auto found = std::find_if(members_.rbegin(), members_.rend(),
                                  [&](const auto& member) { return member.first == key; });
  return found == members_.rend() ? "" : found->second;
}

void ConfigMembers::set(std::string_view key, std::string value) {
  std::erase_if(members_, [&](const auto& member) { return member.first == key; });
  members_.emplace_back(key, std::move(value));
}

std::string ConfigMembers::object_text() const {
  std::vector<std::string> lines;
  lines.reserve(members_.size());
  for (const auto& [key, value] : members_) {
    JsonWriter quoted;
    quoted.value(key);
    lines.push_back(fmt::format("  {}: {}", quoted.take(), value));
  }
  return fmt::format("{{\n{}\n}}\n", join(lines, ",\n"));
}

}  // namespace unquant
