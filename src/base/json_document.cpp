#include "base/json_document.h"

#include <algorithm>
#include <vector>

#include "base/json.h"
#include "base/name_table.h"
#include "base/text.h"

namespace unquant {
namespace {

using simdjson::dom::element;

/// simdjson refuses integers beyond 64 bits and reads -0 as 0. Neither is a count, so both become
/// -1, which leaves the complaint to a caller who knows what the number was for.
bool needs_mask(std::string_view token, JsonSyntax syntax) {
  if (syntax == JsonSyntax::python && is_one_of(token, {"Infinity", "-Infinity", "NaN"}))
    return true;
  const std::string_view digits = token.substr(token.starts_with('-') ? 1 : 0);
  if (!is_digits(digits) || digits[0] == '0') return token == "-0";
  return digits.size() >= 19 && !parse_count(token);
}

/// A quick test that the "-00001" of shard names does not set off.
bool may_have_minus_zero(const std::string& text) {
  for (size_t at = text.find("-0"); at != std::string::npos; at = text.find("-0", at + 2)) {
    if (text[at + 2] < '0' || text[at + 2] > '9') return true;
  }
  return false;
}

void mask_numbers(std::string& text, JsonSyntax syntax) {
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
    end = json_token_end(text, begin);
    const size_t length = end - begin;
    if (length < 2 || !needs_mask(std::string_view(text).substr(begin, length), syntax)) continue;
    text.replace(begin, length, length, ' ').replace(begin, 2, "-1");
  }
}

std::string_view describe(simdjson::error_code error) {
  switch (error) {
    case simdjson::UTF8_ERROR: return "it is not valid UTF-8";
    case simdjson::EMPTY: return "it is empty";
    case simdjson::NUMBER_ERROR: return "it has a malformed number";
    case simdjson::STRING_ERROR: return "a string has a malformed escape";
    case simdjson::UNESCAPED_CHARS: return "a string has a raw control character";
    case simdjson::UNCLOSED_STRING: return "a string is never closed";
    default: return "a bracket, comma or value is missing or out of place, or text follows its end";
  }
}

/// What a file really is, when it was saved or fetched in the wrong way.
std::string_view identify_text(std::string_view text) {
  const bool wide = text.size() >= 2 && (text[0] == '\0') != (text[1] == '\0');
  if (wide || text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF"))
    return "it is UTF-16 text, as Windows PowerShell writes it; save it as UTF-8";
  text = without_leading_space(text);
  if (text.starts_with("version https://git-lfs"))
    return "it is a Git LFS pointer, not the file itself; run 'git lfs pull'";
  if (text.starts_with('<'))
    return "it is an HTML or XML page, not the file itself; check the download's URL and login";
  return {};
}

/// "line 3, column 14"
std::string fault_position(std::string_view text) {
  simdjson::dom::parser parser;
  const size_t offset = find_json_fault(text, [&](std::string_view token) {
    return parser.parse(token.data(), token.size()).error() == simdjson::SUCCESS;
  });
  const std::string_view before = text.substr(0, offset);
  const auto starts_character = [](char c) { return (c & 0xC0) != 0x80; };
  return fmt::format(
      "line {}, column {}", std::ranges::count(before, '\n') + 1,
      std::ranges::count_if(before.substr(before.rfind('\n') + 1), starts_character) + 1);
}

size_t nesting(element value) {
  size_t deepest = 0;
  simdjson::dom::object object;
  simdjson::dom::array array;
  if (value.get(object) == simdjson::SUCCESS) {
    for (const auto member : object) deepest = std::max(deepest, nesting(member.value));
  } else if (value.get(array) == simdjson::SUCCESS) {
    for (const element item : array) deepest = std::max(deepest, nesting(item));
  } else {
    return 0;
  }
  return deepest + 1;
}

struct DuplicateSearch {
  const std::string& file;
  Findings& findings;
  std::vector<std::string_view> keys{};
  size_t found = 0;

  void visit(element value, std::string_view parent) {
    simdjson::dom::object object;
    simdjson::dom::array array;
    if (value.get(array) == simdjson::SUCCESS) {
      for (const element item : array) {
        if (item.is_object() || item.is_array()) visit(item, parent);
      }
    } else if (value.get(object) == simdjson::SUCCESS) {
      check(object, parent);
      for (const auto member : object) visit(member.value, member.key);
    }
  }

  void check(simdjson::dom::object object, std::string_view parent) {
    keys.clear();
    for (const auto member : object) keys.push_back(member.key);
    // Shortcuts for what is common: a header's entry, a sorted index, and a whole header.
    if (keys.size() == 3 && keys[0] != keys[1] && keys[0] != keys[2] && keys[1] != keys[2]) return;
    if (std::ranges::adjacent_find(keys, std::greater_equal<>()) == keys.end()) return;
    if (keys.size() > 16) {
      NameTable names;
      names.reserve(keys.size());
      if (std::ranges::all_of(keys, [&](auto key) { return names.insert(key).second; })) return;
    }
    std::ranges::sort(keys);
    for (size_t i = 1; i < keys.size() && found < most_faults_in_a_file; ++i) {
      if (keys[i] != keys[i - 1] || (i > 1 && keys[i] == keys[i - 2])) continue;
      ++found;
      findings.add(Code::duplicate_key, {file},
                   "duplicate key {}{}; readers disagree on which one counts, so write the file "
                   "again with only one",
                   quote(keys[i]), parent.empty() ? "" : " in " + quote(parent));
    }
  }
};

}  // namespace

JsonDocument::JsonDocument(std::string text, JsonSyntax syntax, std::string file, Code malformed)
    : file_(std::move(file)) {
  if (text.starts_with(byte_order_mark)) {
    if (syntax == JsonSyntax::strict) {
      fail(malformed, {file_},
           "the JSON starts with a byte order mark (BOM), which readers refuse");
    }
    text.erase(0, byte_order_mark.size());
  }
  const auto parse = [&](size_t depth_limit) {
    simdjson::error_code error = parser_.allocate(text.size(), depth_limit);
    if (error == simdjson::SUCCESS) error = parser_.parse(text).get(root_);
    if (error == simdjson::MEMALLOC || error == simdjson::DEPTH_ERROR) return error;
    if (error == simdjson::SUCCESS && !may_have_minus_zero(text)) return error;
    mask_numbers(text, syntax);
    return parser_.parse(text).get(root_);
  };
  // The parser's own limit is not exact, so a document that comes near ours is measured.
  simdjson::error_code error = parse(max_json_depth / 2);
  if (error == simdjson::DEPTH_ERROR) {
    error = parse(max_json_depth + 2);
    if (error == simdjson::SUCCESS) depth_ = nesting(root_);
  }

  if (error == simdjson::MEMALLOC) {
    fail(Code::out_of_memory, {file_}, "not enough memory to parse {} of JSON",
         human_bytes(text.size()));
  }
  if (error == simdjson::DEPTH_ERROR || depth_ > max_json_depth) {
    fail(Code::limit_exceeded, {file_}, "the JSON nests deeper than the limit of {} levels",
         max_json_depth);
  }
  if (error == simdjson::SUCCESS) return;
  if (syntax == JsonSyntax::strict || error == simdjson::EMPTY)
    fail(malformed, {file_}, "invalid JSON: {}; repair it, or download it again", describe(error));
  if (const std::string_view what = identify_text(text); !what.empty())
    fail(malformed, {file_}, "no JSON: {}", what);
  fail(malformed, {file_}, "invalid JSON at {}: {}; repair it, or download it again",
       fault_position(text), describe(error));
}

bool JsonDocument::reaches_depth_limit() const { return depth_ == max_json_depth; }

bool JsonDocument::check_unique_keys(Findings& findings) const {
  DuplicateSearch search{file_, findings};
  search.visit(root_, {});
  return search.found == 0;
}

}  // namespace unquant
