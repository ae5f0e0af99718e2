#pragma once

#include <set>
#include <string>

#include "io/system.h"

namespace unquant {

using Tags = std::set<std::string, std::less<>>;

/// Where a plan's files are written, and how each comes to count as finished. Files are positions
/// in the plan. Any thread may call.
class Workplace {
 public:
  Workplace() = default;
  Workplace(const Workplace&) = delete;
  Workplace& operator=(const Workplace&) = delete;
  virtual ~Workplace() = default;

  /// Whether files are to be synced.
  virtual bool sync() const = 0;

  /// A path that does not exist yet, at which this run alone is to create the file.
  virtual Path claim(size_t file) const = 0;

  /// The file has been created, and is still empty. Throws if it should not have been after all.
  virtual void confirm() const {}

  /// The file has been written and closed. `relaxed` are the checks that it needed relaxed.
  virtual void commit(const Path& path, size_t file, const Tags& relaxed) const = 0;

  /// The file, which has been created and closed, will not be finished. Does not throw.
  virtual void abandon(const Path& path, size_t file) const = 0;

  /// The file has been committed, but its source has turned out to be damaged.
  virtual void retract(const Path& path, size_t file) const = 0;
};

}  // namespace unquant
