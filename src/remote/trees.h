// What lies at and below a URL, seen as files and folders.
//
// A file's `modified_ns` is a hash of its content id. So the fingerprint of a conversion changes
// with the bytes, and not with the commit, the mirror, the cache or a URL's signature.
#pragma once

#include "io/input.h"
#include "remote/client.h"

namespace unquant::remote {

/// Paths are relative and tidy, and the top's is empty. For one thread at a time.
class Tree {
 public:
  Tree() = default;
  Tree(const Tree&) = delete;
  Tree& operator=(const Tree&) = delete;
  virtual ~Tree() = default;

  virtual std::optional<FileInfo> find(const std::string& path) = 0;

  /// Sorted.
  virtual std::vector<std::string> list(const std::string& folder) = 0;

  /// Of a file that `find` has described as `info`, and that reports will call `name`.
  virtual std::unique_ptr<Input> open(const std::string& path, const std::string& name,
                                      const FileInfo& info) = 0;
};

/// Pins the revision and lists it; or, offline, finds it in the cache.
std::unique_ptr<Tree> open_repository(Client& client, const std::string& name,
                                      const Revision& revision);

/// A tree whose top is its one file.
std::unique_ptr<Tree> open_single_file(Client& client, const std::string& name, const Url& url);

}  // namespace unquant::remote
