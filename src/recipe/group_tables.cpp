#include "recipe/group_tables.h"

#include <algorithm>

#include "core/text.h"

namespace unquant {
namespace {

RowAddress address_of(u64 first_word_row, u64 index, u32 bits, u64 group) {
  const u64 bit = index * bits;
  return {static_cast<u32>(first_word_row + bit / 32), static_cast<u32>(group),
          static_cast<u16>(bit % 32), static_cast<u16>(bits)};
}

std::vector<RowAddress> permuted_addresses(GridReader& reader, const Parameter& order,
                                           std::span<const PackedGroup> groups, Interval rows) {
  std::vector<RowAddress> packed;
  packed.reserve(order.columns);
  for (size_t g = 0; g < groups.size(); ++g) {
    for (u64 i = 0; i < groups[g].rows; ++i)
      packed.push_back(address_of(groups[g].first_word_row, i, groups[g].bits, g));
  }

  const std::vector<i64> positions = reader.read_integers(order, 0, order.columns);
  std::vector<bool> seen(positions.size());
  std::vector<RowAddress> addresses(rows.size());
  for (size_t k = 0; k < positions.size(); ++k) {
    const auto position = static_cast<u64>(positions[k]);
    if (position >= seen.size() || seen[position]) {
      fail(Code::bad_group_table, order.tensor->location(),
           "{} is no permutation: entry {} is {}, which is {}", quote(order.tensor->name), k,
           positions[k], position >= seen.size() ? "out of range" : "taken");
    }
    seen[position] = true;
    if (k >= rows.begin && k < rows.end) addresses[k - rows.begin] = packed[position];
  }
  return addresses;
}

std::vector<PackedGroup> read_packed_groups(GridReader& reader, const Recipe& recipe) {
  const Parameter* widths = recipe.find(Role::group_widths);
  if (!widths) return {};
  const auto damaged = [&](std::string_view why) {
    fail(Code::bad_group_table, widths->tensor->location(), "{} is damaged: {}",
         quote(widths->tensor->name), why);
  };
  const std::vector<i64> pairs = reader.read_integers(*widths, 0, widths->columns);
  const u64 word_rows = recipe.codes().shape[0];

  std::vector<PackedGroup> groups;
  u64 total = 0;
  for (size_t i = 0; i < pairs.size(); i += 2) {
    const auto bits = static_cast<u32>(pairs[i]);
    const auto start = static_cast<u64>(pairs[i + 1]);
    const u64 end = i + 2 < pairs.size() ? static_cast<u64>(pairs[i + 3]) : word_rows;
    if (bits < 2 || bits > 8 || bits == 7)
      damaged(fmt::format("group {} has {} bits", i / 2, bits));
    if ((i == 0 && start != 0) || start >= end || end > word_rows || (end - start) * 32 % bits != 0)
      damaged(fmt::format("group {} spans rows {} to {} of {}", i / 2, start, end, word_rows));
    groups.push_back({bits, start, (end - start) * 32 / bits});
    total += groups.back().rows;
  }
  if (total != recipe.rows)
    damaged(fmt::format("its groups hold {} inputs, not {}", total, recipe.rows));
  return groups;
}

std::vector<RowAddress> read_row_addresses(GridReader& reader, const Recipe& recipe,
                                           std::span<const PackedGroup> groups, Interval rows) {
  if (const Parameter* order = recipe.find(Role::row_order))
    return permuted_addresses(reader, *order, groups, rows);
  std::vector<u32> mapped;
  if (const Parameter* table = recipe.find(Role::row_groups))
    mapped = read_groups(reader, *table, recipe.find(Role::scale)->rows, rows);
  std::vector<RowAddress> addresses(rows.size());
  for (u64 row = rows.begin; row < rows.end; ++row) {
    const u64 group = mapped.empty() ? row / recipe.block_rows : mapped[row - rows.begin];
    addresses[row - rows.begin] = address_of(0, row, recipe.coding.bits, group);
  }
  return addresses;
}

}  // namespace

std::vector<u32> read_groups(GridReader& reader, const Parameter& table, u64 groups,
                             Interval range) {
  const std::vector<i64> values = reader.read_integers(table, range.begin, range.size());
  std::vector<u32> checked(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] < 0 || static_cast<u64>(values[i]) >= groups) {
      fail(Code::bad_group_table, table.tensor->location(),
           "{} puts input {} in group {}, but there are only {}; the file is damaged",
           quote(table.tensor->name), range.begin + i, values[i], count_of(groups, "group"));
    }
    checked[i] = static_cast<u32>(values[i]);
  }
  return checked;
}

void RowMap::update(GridReader& reader, const Recipe& recipe, Interval rows) {
  const std::tuple wanted{&recipe, reader.matrix(), rows.begin, rows.end};
  if (known_ == wanted) return;
  known_ = {};
  packed_groups = read_packed_groups(reader, recipe);
  addresses = read_row_addresses(reader, recipe, packed_groups, rows);
  word_rows = groups = {UINT64_MAX, 0};
  for (const RowAddress& address : addresses) {
    const u64 words = address.shift + address.bits > 32 ? 2 : 1;
    word_rows = {std::min<u64>(word_rows.begin, address.word_row),
                 std::max(word_rows.end, address.word_row + words)};
    groups = {std::min<u64>(groups.begin, address.group),
              std::max<u64>(groups.end, address.group + 1)};
  }
  for (RowAddress& address : addresses) {
    address.word_row -= static_cast<u32>(word_rows.begin);
    address.group -= static_cast<u32>(groups.begin);
  }
  known_ = wanted;
}

}  // namespace unquant
