// Every change that a run makes to a DEST on a mount, and to the work folder in it.
//
// A method throws `not_found` if another run has got there first; the caller then looks again.
#pragma once

#include <atomic>
#include <mutex>

#include "output/mount_decision.h"

namespace unquant {

class MountFolder final : public Workplace {
 public:
  /// `state` is always the last look. What this run does is noted in `memory`.
  MountFolder(const Plan& plan, WorkFolder& work, const MountState& state, MountMemory& memory)
      : plan_(plan), work_(work), state_(state), memory_(memory), writer_(work.new_writer()) {}

  void probe();
  void announce();

  /// Throws if the mount deletes nothing at all, and blames `file`. Call `probe` first.
  void require_deleting(const Path& file) const;

  /// Deletes old files, unless they have changed since they were seen.
  void clear(std::span<const ExistingFile> old) const;

  /// Makes ready for giving `files`, which are sorted, their final names.
  void prepare_to_place(std::span<const size_t> files);

  bool sync() const override { return work_.sync(); }
  Path claim(size_t file) const override;
  void confirm() const override;
  void commit(const Path& path, size_t file, const Tags& relaxed) const override;
  void abandon(const Path& path, size_t file) const override;
  void retract(const Path& path, size_t /*file*/) const override { try_delete(path); }

  /// Renames a staged file to its final name.
  void move_in(size_t file) const;

  /// Whether another run has ended this round or taken over a file, which can make any call fail.
  bool was_overtaken();

  /// Gives up the claims under which no file was created.
  void release_claims();

  /// Removes data whose writer has left it unfinished.
  void remove_stale_data() const;

  /// Both end a round, and remove as much of its folder as the mount allows.
  void seal() const;
  void discard(const WorkName& other) const;

  /// Takes back this run's probe and announcement, and removes folders that hold nothing.
  void leave();

 private:
  Marker own(Marker::Kind kind) const { return {state_.round, kind, 0, 0, writer_}; }
  Path path_of(const Marker& marker) const { return work_.path() / marker.text(); }
  Path final_path(size_t file) const { return plan_.folder / plan_.files[file].name; }
  Marker claim_of(size_t file) const;
  Marker claim_after_ours(size_t file) const;

  bool is_announced() const;
  void require_announced() const;
  bool delete_final(const Path& path, const std::optional<Marker>& rival_claim) const;
  void take(std::span<const size_t> files) const;
  void hold(size_t file) const;
  void keep_claim(size_t file) const;
  void end_round(const Path& folder, const Marker& end) const;

  const Plan& plan_;
  WorkFolder& work_;
  const MountState& state_;
  MountMemory& memory_;
  std::string writer_;
  std::optional<Marker> probe_;

  mutable std::mutex mutex_;         // Guards `memory_` and the two sets.
  mutable std::set<size_t> unused_;  // Claimed since the last look, and with nothing to show yet.
  mutable std::set<size_t> handed_out_;  // By `claim`, and neither committed nor abandoned.
  mutable std::atomic<bool> lost_a_file_ = false;
};

}  // namespace unquant
