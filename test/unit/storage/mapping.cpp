// A file that shrinks while it is mapped.
#include <fcntl.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "base/finding.h"
#include "storage/input.h"
#include "support/catch.h"

namespace unquant::test {
namespace {

/// Two MiB of the letter x, which are in the page cache.
struct ScratchFile {
  Path path = std::filesystem::temp_directory_path() / fmt::format("unquant-mapping-{}", getpid());

  ScratchFile() { std::ofstream(path) << std::string(2 * MiB, 'x'); }
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile() { unlink(path.c_str()); }

  Descriptor open() const {
    Mapping::catch_bus_errors();
    return Descriptor::open(path, O_RDONLY);
  }
};

TEST_CASE("what a mapped file loses reads as zeros, and is then known") {
  const ScratchFile file;
  const Mapping kept(file.open(), file.path, 1, MiB / 2);
  const Mapping lost(file.open(), file.path, MiB + 1, MiB / 2);
  CHECK(lost.data()[100] == 'x');
  CHECK(lost.intact());

  std::filesystem::resize_file(file.path, MiB);
  CHECK(lost.data()[MiB / 4] == 0);
  CHECK(!lost.intact());
  CHECK(kept.data()[MiB / 4] == 'x');
  CHECK(kept.intact());
}

TEST_CASE("a file that shrinks between two mapped reads is reported") {
  const ScratchFile file;
  Mapping::catch_bus_errors();
  const auto input = open_input(file.path, find_file(file.path), IoMethod::mmap);
  REQUIRE(input->read_text(0, MiB) == std::string(MiB, 'x'));

  std::filesystem::resize_file(file.path, MiB / 2);
  CHECK_THROWS_AS(input->read_text(0, MiB), Error);
}

}  // namespace
}  // namespace unquant::test
