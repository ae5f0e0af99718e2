#include "model/outline.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"

namespace unquant {
namespace {

bool holds_layers(std::string_view list) {
  return is_one_of(last_component(list), {"layers", "layer", "h", "blocks", "block"});
}

}  // namespace

std::string Outline::Member::text() const {
  return after_expert.empty() ? std::string(start) : fmt::format("{}.*.{}", start, after_expert);
}

std::vector<u32>& Outline::LastEntry::in(std::map<std::string_view, List>& lists,
                                         const NumberedName& name) {
  if (!entries || list != name.before) *this = {name.before, &lists[name.before]};
  if (!members || number != name.number) {
    number = name.number;
    members = &(*entries)[number];
  }
  return *members;
}

u32 Outline::place_of(const Member& member) {
  const auto [entry, is_new] =
      places_.try_emplace({member.start, member.after_expert}, static_cast<u32>(members.size()));
  if (is_new) members.push_back(member);
  return entry->second;
}

void Outline::excuse(std::string_view name) {
  if (const auto place = enter(name, 1)) excused_.insert(*place);
}

std::optional<u32> Outline::enter(std::string_view name, size_t rank) {
  const auto first = split_at_number(name);
  if (!first) return std::nullopt;
  auto expert = first;
  while (expert && !expert->before.ends_with(".experts"))
    expert = split_at_next_number(name, *expert);

  Member member{first->after, {}, rank};
  if (expert && expert->before.size() > first->before.size()) {
    member.start = expert->before.substr(name.size() - first->after.size());
    member.after_expert = expert->after;
  }
  const u32 place = place_of(member);
  if (expert) last_expert_.in(experts, *expert).push_back(place);
  if (first->before == last_layer_.list || holds_layers(first->before))
    last_layer_.in(stacks, *first).push_back(place);
  return place;
}

void Outline::finish() {
  for (auto* lists : {&stacks, &experts}) {
    for (auto& [prefix, list] : *lists) {
      for (auto& [number, places] : list) {
        std::ranges::sort(places);
        places.erase(std::unique(places.begin(), places.end()), places.end());
        std::erase_if(places, [&](u32 place) { return excused_.contains(place); });
      }
    }
  }
}

std::string absent_entries(std::string_view prefix, const Outline::List& list, u64 count) {
  constexpr size_t most = 3;
  std::vector<std::string> names;
  for (u64 number = 0; number < count && names.size() <= most; ++number) {
    if (!list.contains(number)) names.push_back(quote(fmt::format("{}.{}", prefix, number)));
  }
  if (names.size() > most) names.back() = "and more";
  return join(names);
}

}  // namespace unquant
