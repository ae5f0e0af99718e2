// Walking a checkpoint's folder: where the weights are, and what else comes along.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/config.h"

namespace unquant {

/// All paths are relative to the root.
struct FolderScan {
  struct Weights {
    Path folder;
    std::vector<std::string> names;  ///< Shards and indexes.
    bool holds_destination = false;  ///< DEST is a file here, and is left out of `names`.
    bool accessory = false;          ///< A subfolder with another model that this one comes with.
  };

  std::vector<Weights> weights;
  std::vector<Path> side_files;   ///< To be copied.
  std::vector<Path> left_behind;  ///< Quantizer files, other formats, records and whole folders.
};

/// Reports a dangling link. It is serious only if the name is that of a file that loaders need.
void report_broken_link(const Path& link, QuantizerFiles quantizer_files, Findings& findings);

/// `destination` is passed over if it lies inside `root`; throws if it is a component there.
FolderScan scan_folder(const Store& store, const Path& root, const std::optional<Path>& destination,
                       QuantizerFiles quantizer_files, Findings& findings);

}  // namespace unquant
