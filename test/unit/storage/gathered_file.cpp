// Pieces of a file that come in any order, through fewer blocks than they have edges.
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <random>

#include "storage/output_file.h"
#include "storage/store.h"
#include "support/catch.h"

namespace unquant::test {

TEST_CASE("a gathered file has every byte in its place, in whatever order the pieces come") {
  const u64 writers = GENERATE(0, 1, 3);
  std::mt19937 random(writers);
  std::string bytes(40 * sector_bytes + 123, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  std::vector<std::pair<u64, u64>> pieces;
  for (u64 at = 0; at < bytes.size(); at += pieces.back().second)
    pieces.emplace_back(at, std::min<u64>(random() % (3 * sector_bytes) + 1, bytes.size() - at));
  std::ranges::shuffle(pieces, random);

  const Path path =
      std::filesystem::temp_directory_path() / fmt::format("unquant-gathered-{}", getpid());
  OutputFile file(path, Medium::memory, false);
  BlockPool pool(sector_bytes, 2);
  GatheredFile gathered(file, bytes.size(), pool, writers, false);
  for_each_in_parallel(pieces.size(), 3, [&](u64 i) {
    const auto [offset, length] = pieces[i];
    gathered.put(offset, bytes_of(bytes).subspan(offset, length));
  });
  gathered.flush();
  file.finish();
  CHECK(open_local_store()->read_text(path) == bytes);
  std::filesystem::remove(path);
}

}  // namespace unquant::test
