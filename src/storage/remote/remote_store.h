// The store for a run that has URLs among its paths.
//
// A URL may hold a password or a signature. So it is exchanged, before anything else sees it, for a
// name without them, and only this store knows which URL a name stands for. No message, report or
// output can then give one away.
#pragma once

#include <deque>

#include "storage/input.h"
#include "storage/remote/client.h"
#include "storage/store.h"

namespace unquant::remote {

// What lies at and below a URL, seen as files and folders.
//
// A file's `modified_ns` is a hash of its content id. So the fingerprint of a conversion changes
// with the bytes, and not with the commit, the mirror, the cache or a URL's signature.

/// Paths are relative and tidy, and the top's is empty. For one thread at a time.
class Tree {
 public:
  Tree() = default;
  Tree(const Tree&) = delete;
  Tree& operator=(const Tree&) = delete;
  virtual ~Tree() = default;

  virtual std::optional<FileInfo> find(const std::string& path) = 0;

  /// The names in `folder`, sorted.
  virtual std::vector<std::string> list(const std::string& folder) = 0;

  /// Opens a file that `find` has described as `info`. Reports will call it `name`.
  virtual std::unique_ptr<Input> open(const std::string& path, const std::string& name,
                                      const FileInfo& info) = 0;
};

class RemoteStore final : public Store {
 public:
  /// Paths that are not URLs go to `local`.
  RemoteStore(std::unique_ptr<Store> local, Environment environment, Listeners listeners)
      : local_(std::move(local)), client_(std::move(environment), std::move(listeners)) {}

  /// Returns the name to use for `url` from now on. It makes no request, and must not run while
  /// other threads use the store. Throws a usage `Error` if the URL is not one that can be read.
  std::string admit(const std::string& url);

  std::optional<FileInfo> find(const Path& path) const override;
  std::vector<std::string> list(const Path& folder) const override;
  Path resolve(const Path& path) const override;
  std::unique_ptr<Input> open(const Path& path, Content content) const override;
  [[noreturn]] void fail_missing(const Path& path) const override;

 private:
  /// A revision or a file, however many arguments name it. It is opened when first asked about.
  struct Source {
    std::variant<Revision, Url> where;
    std::unique_ptr<Tree> tree{};
    std::optional<Finding> failure{};
  };

  /// A path, as a tree knows it.
  struct Place {
    Tree& tree;
    std::string path;
  };

  std::string admit_repository(const HubAddress& address);
  std::string admit_file(const Url& url);

  /// Nothing for a URL that is not at or below one that was admitted.
  std::optional<Place> place_of(const Path& path) const;
  Tree& tree_of(Source& source, const std::string& name) const;

  std::unique_ptr<Store> local_;
  mutable Client client_;
  mutable std::mutex mutex_;
  std::deque<Source> sources_;
  std::map<std::string, Source*, std::greater<>> roots_;  // A name comes before its prefixes.
};

}  // namespace unquant::remote
