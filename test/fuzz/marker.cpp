// Runs tell each other what they have done through the names of files, beside which a user may put
// any other. No name makes the parser fail, and a marker of a file leads to that file's data.
#include "output/mount_decision.h"
#include "require.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace unquant;
  const auto marker = parse_marker({data, size});
  if (!marker || !marker->concerns_file()) return 0;
  const auto its_data = parse_marker(marker->data().text());
  require(its_data && its_data->round == marker->round && its_data->file == marker->file &&
              its_data->writer == marker->writer,
          "the data that a marker speaks of can be found again");
  return 0;
}
