// Where each low-rank pair of an adapter belongs in the base, and whether it fits there.
#pragma once

#include "adapter/adapter.h"
#include "adapter/base_names.h"

namespace unquant {

struct PlacedUpdate {
  BaseTensor* target;
  Update update;  ///< Meaningless if `target->tensor` is null.
};

/// Reports every module that cannot be placed, and leaves it out.
std::vector<PlacedUpdate> place_modules(const Adapter& adapter, BaseNames& base,
                                        Findings& findings);

}  // namespace unquant
