// The hidden folder in which a conversion gathers its files. Several runs may share it, unlocked.
//
//   N.HOST-PID-RANDOM.tmp   file N of the plan, being written
//   N[+CAVEAT...]           file N, finished. A caveat says which runs may use it.
//
// Publishing renames the folder itself, to NAME.clearing and then NAME.publishing. Each rename
// succeeds for one run only, and cuts off the steps of the stage before.
#pragma once

#include "convert/plan.h"

namespace unquant {

/// Another run moved or removed what this one was using. The remedy is to look again.
struct Overtaken {};

/// The checks that a finished shard got past only because they were relaxed.
struct Caveats {
  OnOverflow overflow = OnOverflow::error;
  bool zero_scale = false;

  bool any() const { return overflow != OnOverflow::error || zero_scale; }
};

class WorkFolder {
 public:
  enum class Stage : u8 { filling, clearing, publishing };

  struct Finished {
    std::string name;
    bool relaxed = false;
    bool synced = true;
  };

  /// `accepted` are the caveats that this run may use.
  WorkFolder(const Plan& plan, const std::string& fingerprint, Caveats accepted, bool sync);

  Path path(Stage stage = Stage::filling) const;
  bool sync() const { return sync_; }

  void create();

  /// The finished files that this run may use, by their positions in the plan.
  std::map<size_t, Finished> finished(Stage stage = Stage::filling) const;

  Path scratch_path(size_t file) const;

  /// Gives a scratch file, which has been closed, its finished name.
  void commit(const Path& scratch, size_t file, const Caveats& caveats) const;

  /// Removes scratch files whose writers are dead or whose work another has finished.
  void remove_stale_scratch() const;

  /// Takes back what `create` made, if nothing is in it.
  void remove_if_unused();

  /// The work folders of other plans for the same DEST.
  std::vector<Path> others() const;

 private:
  const Plan& plan_;
  std::string prefix_;
  std::string name_;
  Caveats accepted_;
  bool sync_;
  std::string boot_;
  std::vector<Path> created_;
};

}  // namespace unquant
