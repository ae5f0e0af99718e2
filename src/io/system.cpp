#include "io/system.h"

#include <fcntl.h>
#include <unistd.h>

#include <system_error>

#include "core/finding.h"

namespace unquant {

void fail_errno(std::string_view action, const Path& path) {
  const int error = errno;
  Code code = Code::io_error;
  if (error == ENOSPC || error == EDQUOT || error == EFBIG) code = Code::disk_full;
  if (error == ENOENT) code = Code::not_found;
  if (error == ENOMEM) code = Code::out_of_memory;
  fail(code, {path.string()}, "cannot {}: {}", action, std::generic_category().message(error));
}

Descriptor Descriptor::open(const Path& path, int flags, u32 permissions) {
  return Descriptor(retry([&] { return ::open(path.c_str(), flags | O_CLOEXEC, permissions); }));
}

bool Descriptor::close() { return !valid() || ::close(std::exchange(number_, -1)) == 0; }

}  // namespace unquant
