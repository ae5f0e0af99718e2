// Hashes that stand for the bytes that a plan will produce, so that a run can tell whether it may
// continue the work of another.
//
// They cover no path, device or inode, so every machine of a cluster gets the same.
#pragma once

#include <string>

#include "output/plan.h"

namespace unquant {

struct Fingerprint {
  /// Of all that decides the shards' bytes, and of nothing else: this build, the plan of their
  /// tensors, and the headers, sizes, times and a sample of the content of the files that hold
  /// those.
  std::string shards;

  /// Of the other files, which are quick to write again.
  std::string side_files;
};

Fingerprint fingerprint(const Plan& plan);

}  // namespace unquant
