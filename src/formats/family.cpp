#include "formats/family.h"

#include "formats/family_table.h"

namespace unquant {

#define UNQUANT_DECLARE(name) \
  namespace name {            \
  Family family();            \
  }
UNQUANT_FAMILIES(UNQUANT_DECLARE)
#undef UNQUANT_DECLARE

std::span<const Family> families() {
#define UNQUANT_DESCRIBE(name) name::family(),
  static const std::vector<Family> table{UNQUANT_FAMILIES(UNQUANT_DESCRIBE)};
#undef UNQUANT_DESCRIBE
  return table;
}

const Vocabulary& vocabulary() {
  static const Vocabulary merged = [] {
    const auto append = [](Names& to, const Names& from) {
      to.insert(to.end(), from.begin(), from.end());
    };
    Vocabulary all;
    for (const Family& family : families()) {
      for (const SettingsFile& file : family.settings_files)
        all.settings_files.push_back(file.name);
      append(all.model_keys, family.model_keys);
      append(all.codes, family.codes);
      append(all.code_suffixes, family.code_suffixes);
      all.parts.insert(family.parts.begin(), family.parts.end());
      append(all.part_suffixes, family.part_suffixes);
      append(all.input_scalings, family.input_scalings);
      all.run_time_extras.insert(family.run_time_extras.begin(), family.run_time_extras.end());
      append(all.assumptions, family.assumptions);
    }
    return all;
  }();
  return merged;
}

}  // namespace unquant
