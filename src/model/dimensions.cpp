#include "model/dimensions.h"

#include <fmt/format.h>

#include <algorithm>

namespace unquant {
namespace {

bool counts_experts(std::string_view key) {
  return is_one_of(key,
                   {"num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"});
}

}  // namespace

Dimensions::Dimensions(const Json& config)
    : top(config), text(config["text_config"].is_object() ? config["text_config"] : config) {
  gather(config);
}

void Dimensions::gather(const Json& level) {
  for (const Json::Member& member : level.members()) {
    if (member.first.starts_with("quantization") || member.first == "compression_config") continue;
    members_.push_back(&member);
    gather(member.second);
  }
}

Dimensions::Counts Dimensions::counts_in(const Json& level, Words keys) {
  Counts counts;
  for (const std::string_view key : keys) {
    if (const auto value = level[key].count()) counts.push_back({key, *value});
  }
  return counts;
}

Dimensions::Counts Dimensions::counts_anywhere(const KeyTest& test) const {
  Counts counts;
  for (const Json::Member* member : members_) {
    const auto value = member->second.count();
    if (value && test(member->first)) counts.push_back({member->first, *value});
  }
  return counts;
}

bool Dimensions::has_anywhere(const KeyTest& test) const {
  return std::ranges::any_of(members_,
                             [&](const Json::Member* member) { return test(member->first); });
}

Dimensions::Counts Dimensions::widths() const {
  Counts counts;
  for (const auto& [key, value] : text.members()) {
    if (is_width_key(key) && value.count()) counts.push_back({key, *value.count()});
  }
  return counts;
}

Dimensions::Counts Dimensions::expert_counts() const {
  const bool varies = std::ranges::any_of(members_, [&](const Json::Member* member) {
    return member->second.is_array() &&
           (counts_experts(member->first) || member->first == "moe_intermediate_size");
  });
  return varies ? Counts() : counts_anywhere(counts_experts);
}

Dimensions::Counts Dimensions::text_expert_counts() const {
  const Counts all = expert_counts();
  Counts own = all;
  std::erase_if(own, [&](const Count& count) { return text[count.key].count() != count.value; });
  return own.empty() ? all : own;
}

bool is_width_key(std::string_view key) {
  return is_one_of(key, {"hidden_size", "d_model", "n_embd"});
}

bool has_value(const Dimensions::Counts& counts, u64 value) {
  return std::ranges::count(counts, value, &Dimensions::Count::value) > 0;
}

std::string counts_text(const Dimensions::Counts& counts) {
  std::vector<std::string> parts;
  for (const auto& [key, value] : counts) parts.push_back(fmt::format("{} is {}", key, value));
  return join(parts, " and ");
}

bool is_side_name(std::string_view name) {
  return contains_any(name, {"vis", "image", "audio", "speech", "depth", "mtp"});
}

}  // namespace unquant
