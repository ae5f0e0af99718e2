// Verifying a file of the Hub against its listed hash, without downloading it twice.
//
// A hash takes its bytes in order, but they arrive in ranges, over many connections, and a weight's
// scales may lie far from its codes. So each range is hashed when its turn comes. Until then it is
// copied aside if there is room, and else its reader waits. A gap that nobody is reading is fetched
// for the hash alone if most reads lie beyond it; if most lie before it, the range is let go, and
// is fetched again at the end. Either way only the smaller part, the scales, is read twice.
#pragma once

#include <memory>

#include "storage/input.h"
#include "storage/remote/hub.h"

namespace unquant::remote {

/// What has been hashed of one file, however often that is opened.
class ContentCheck;

std::shared_ptr<ContentCheck> make_content_check(const std::string& name, const ListedFile& listed);

/// `file`, under the name and the description that it has as part of the repository, with every
/// read going through `check`. The read that completes the hash throws if that is not the listed
/// one, so a file that is read once from start to end needs no other call.
std::unique_ptr<Input> with_content_check(std::unique_ptr<Input> file, const std::string& name,
                                          const FileInfo& info,
                                          std::shared_ptr<ContentCheck> check);

}  // namespace unquant::remote
