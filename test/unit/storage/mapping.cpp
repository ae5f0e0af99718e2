// A file that shrinks while it is mapped.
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

  std::unique_ptr<Input> open(IoMethod method) const {
    Mapping::catch_bus_errors();
    return open_input(path, find_file(path), method);
  }
};

TEST_CASE("what a mapped file loses reads as zeros, and is then reported") {
  const ScratchFile file;
  const auto input = file.open(IoMethod::automatic);
  const auto kept = input->map(1, MiB / 2);
  const auto lost = input->map(MiB + 1, MiB / 2);
  REQUIRE(kept);
  REQUIRE(lost);
  CHECK(lost->data()[100] == 'x');
  CHECK_NOTHROW(input->check_intact(*lost));

  std::filesystem::resize_file(file.path, MiB);
  CHECK(lost->data()[MiB / 4] == 0);
  CHECK_THROWS_AS(input->check_intact(*lost), Error);
  CHECK(kept->data()[MiB / 4] == 'x');
  CHECK(kept->intact());
}

TEST_CASE("a file that shrinks between opening and mapping is reported too") {
  const ScratchFile file;
  const auto input = file.open(IoMethod::automatic);
  REQUIRE(input->map(0, MiB));

  std::filesystem::resize_file(file.path, MiB / 2);
  const auto lost = input->map(0, MiB);
  REQUIRE(lost);
  CHECK_THROWS_AS(input->check_intact(*lost), Error);
}

TEST_CASE("nothing is mapped under --io read, or where the padding would pass the end") {
  const ScratchFile file;
  CHECK(!file.open(IoMethod::read)->map(0, MiB));
  CHECK(!file.open(IoMethod::automatic)->map(MiB, MiB));
}

}  // namespace
}  // namespace unquant::test
