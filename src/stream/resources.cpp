#include "stream/resources.h"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <thread>

#include "core/text.h"
#include "io/files.h"

namespace unquant {
namespace {

/// CPUs by the quota of one cgroup folder, of either version; `UINT64_MAX` if it sets none.
u64 quota_of(const Path& group) {
  std::string line = first_line(group / "cpu.max");
  if (line.empty())
    line = first_line(group / "cpu.cfs_quota_us") + " " + first_line(group / "cpu.cfs_period_us");
  const size_t space = line.find(' ');
  const auto quota = parse_count(line.substr(0, space));
  const u64 period = parse_count(line.substr(space + 1)).value_or(0);
  return quota && period > 0 ? ceil_div(*quota, period) : UINT64_MAX;
}

/// Likewise, its bytes of memory.
u64 memory_of(const Path& group) {
  std::string line = first_line(group / "memory.max");
  if (line.empty()) line = first_line(group / "memory.limit_in_bytes");
  return parse_count(line).value_or(UINT64_MAX);
}

/// The least that the process's cgroups and their ancestors allow of what `controller` limits.
u64 cgroup_limit(std::string_view controller, u64 (*limit_of)(const Path&)) {
  u64 least = UINT64_MAX;
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const auto fields = split(line, ':');
    const bool unified = line.starts_with("0::");
    if (!unified && (fields.size() < 3 || !is_among(controller, split(fields[1], ',')))) continue;
    const Path mount = Path("/sys/fs/cgroup") / (unified ? "" : controller);
    Path group = Path(line.substr(std::min(line.find('/'), line.size()))).relative_path();
    for (; !group.empty(); group = group.parent_path())
      least = std::min(least, limit_of(mount / group));
    least = std::min(least, limit_of(mount));
  }
  return least;
}

u64 available_cpus() {
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  const u64 cpus =
      known ? static_cast<u64>(CPU_COUNT(&allowed)) : std::thread::hardware_concurrency();
  return std::max<u64>(std::min(cpus, cgroup_limit("cpu", quota_of)), 1);
}

u64 most_workers() {
  constexpr u64 shared_files = 96;  // The pool of inputs, the shards being filled, and some spare.
  constexpr u64 files_per_worker = 2;
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) files.rlim_cur = RLIM_INFINITY;
  const u64 spare = files.rlim_cur - std::min<u64>(files.rlim_cur, shared_files);
  return std::clamp<u64>(spare / files_per_worker, 1, 1024);
}

}  // namespace

u64 Resources::memory_limit(u64 wanted) const {
  // The other half is for headers, the program itself and dirty pages.
  static const u64 affordable = cgroup_limit("memory", memory_of) / 2;
  if (max_memory > 0) return max_memory;
  return wanted > affordable ? affordable : 0;
}

u64 Resources::usable_threads() const {
  return std::min(threads > 0 ? threads : available_cpus(), most_workers());
}

}  // namespace unquant
