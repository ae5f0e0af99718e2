#include "values.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <stdexcept>

namespace unquant::cli {
namespace {

[[noreturn]] void refuse(std::string_view text, std::string_view expected) {
  throw std::invalid_argument(fmt::format("{} is not {}", quote(text), expected));
}

/// The counts on both sides of `separator`.
std::optional<std::pair<u64, u64>> two_counts(std::string_view text, char separator) {
  const size_t middle = text.find(separator);
  const auto first = parse_count(text.substr(0, middle));
  const auto second = parse_count(text.substr(middle + 1));
  if (middle == std::string_view::npos || !first || !second) return std::nullopt;
  return std::pair(*first, *second);
}

template <class Value>
Value read_choice(std::string_view text,
                  std::initializer_list<std::pair<std::string_view, Value>> choices) {
  Names names;
  for (const auto& [name, value] : choices) {
    if (lowercase(text) == name) return value;
    names.push_back(name);
  }
  refuse(text, fmt::format("one of {}", fmt::join(names, ", ")));
}

}  // namespace

u64 read_count(std::string_view text) {
  const u64 count = parse_count(text).value_or(0);
  if (count == 0) refuse(text, "a whole number of at least 1");
  return count;
}

u64 read_size(std::string_view text) {
  const auto size = parse_size(text);
  if (!size) refuse(text, "a size, such as 5GB, 512MiB or 1000000");
  return *size;
}

double read_tolerance(std::string_view text) {
  double value = -1;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, value).ptr != end || !std::isfinite(value) || value < 0) {
    refuse(text, "a number of at least 0");
  }
  return value;
}

double read_strength(std::string_view text) {
  double value = NAN;
  const char* end = text.data() + text.size();
  const char* begin = text.data() + (text.starts_with('+') ? 1 : 0);
  constexpr double most = 1e6;
  if (std::from_chars(begin, end, value).ptr != end || !(std::abs(value) <= most))
    refuse(text, "a number, such as 0.8 or -1");
  return value;
}

std::optional<DType> read_dtype(std::string_view text) {
  const auto dtype = parse_output_type(text);
  if (!dtype && lowercase(text) != "auto") refuse(text, "one of auto, bf16, fp16, fp32");
  return dtype;
}

IoMethod read_io_method(std::string_view text) {
  using enum IoMethod;
  return read_choice<IoMethod>(
      text, {{"auto", automatic}, {"read", read}, {"mmap", mmap}, {"direct", direct}});
}

OnOverflow read_on_overflow(std::string_view text) {
  using enum OnOverflow;
  return read_choice<OnOverflow>(text, {{"error", error}, {"saturate", saturate}, {"inf", inf}});
}

ScaleMode read_scale_mode(std::string_view text) {
  using enum ScaleMode;
  return read_choice<ScaleMode>(text, {{"auto", automatic}, {"keep", keep}, {"fresh", fresh}});
}

Code read_code(std::string_view text) {
  const auto found = std::ranges::find(all_codes(), lowercase(text), &CodeInfo::name);
  if (found == all_codes().end())
    refuse(text, "a finding code, as shown in brackets after each finding");
  return found->code;
}

BlockSize read_block_size(std::string_view text) {
  const auto sides = two_counts(lowercase(text), 'x');
  if (!sides || sides->first == 0 || sides->second == 0)
    refuse(text, "rows x columns, such as 128x128");
  return {std::min(sides->first, whole_axis), std::min(sides->second, whole_axis)};
}

ScalePair read_scale_pair(std::string_view text) {
  const size_t middle = text.find('=');
  ScalePair pair{std::string(text.substr(0, middle)), std::string(text.substr(middle + 1))};
  const auto stars = std::ranges::count(pair.weight, '*');
  if (middle == std::string_view::npos || pair.weight.empty() || pair.scale.empty() || stars > 1 ||
      std::ranges::count(pair.scale, '*') > stars) {
    refuse(text, "WEIGHT=SCALE, with one * on both sides or none");
  }
  return pair;
}

RenameRule read_rename_rule(std::string_view text) {
  const auto sides = split(text, '=');
  if (sides.size() != 2 || sides[0].empty() || sides[1].empty() ||
      std::ranges::count(sides[0], '*') != std::ranges::count(sides[1], '*'))
    refuse(text, "FROM=TO, with as many * on each side");
  // The name goes into a header, which must be UTF-8.
  if (!is_utf8(text)) refuse(text, "valid UTF-8");
  return {std::string(sides[0]), std::string(sides[1])};
}

Share read_share(std::string_view text) {
  const auto part = two_counts(text, '/');
  if (!part || part->first >= part->second) refuse(text, "I/N with I from 0 to N-1, such as 0/8");
  return {part->first, part->second};
}

void read_device(std::string_view text, Resources& resources) {
  const std::string name = lowercase(text);
  const u64 index =
      name.starts_with("cuda:") ? parse_count(name.substr(5)).value_or(UINT64_MAX) : 0;
  if (index > INT32_MAX ||
      !(is_one_of(name, {"auto", "cpu", "cuda"}) || name.starts_with("cuda:"))) {
    refuse(text, "one of auto, cpu, cuda, cuda:N");
  }
  resources.device = name == "auto"  ? Resources::Device::automatic
                     : name == "cpu" ? Resources::Device::cpu
                                     : Resources::Device::cuda;
  resources.device_index = static_cast<int>(index);
}

void read_assumption(std::string_view text, FormatOptions& formats) {
  const std::string choice = lowercase(text);
  if (!is_among(choice, known_assumptions()))
    refuse(text, fmt::format("one of {}", fmt::join(known_assumptions(), ", ")));
  const auto sides = split(choice, '=');
  formats.assumptions[std::string(sides[0])] = sides[1];
}

}  // namespace unquant::cli
