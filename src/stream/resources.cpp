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

u64 cgroup_cpus() {
  u64 cpus = UINT64_MAX;
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const bool unified = line.starts_with("0::");
    if (!unified && !contains(line, ":cpu,") && !contains(line, ":cpu:") &&
        !contains(line, ",cpu:"))
      continue;
    const Path mount = unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu";
    Path group = Path(line.substr(std::min(line.find('/'), line.size()))).relative_path();
    for (; !group.empty(); group = group.parent_path())
      cpus = std::min(cpus, quota_of(mount / group));
    cpus = std::min(cpus, quota_of(mount));
  }
  return cpus;
}

u64 available_cpus() {
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  const u64 cpus =
      known ? static_cast<u64>(CPU_COUNT(&allowed)) : std::thread::hardware_concurrency();
  return std::max<u64>(std::min(cpus, cgroup_cpus()), 1);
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

u64 Resources::usable_threads() const {
  return std::min(threads > 0 ? threads : available_cpus(), most_workers());
}

}  // namespace unquant
