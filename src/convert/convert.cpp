#include "convert/convert.h"

#include <algorithm>
#include <numeric>

#include "convert/destination.h"
#include "convert/fill.h"
#include "convert/fingerprint.h"
#include "convert/publish.h"
#include "core/interrupt.h"

namespace unquant {
namespace {

class Conversion {
 public:
  Conversion(const Model& model, const ConvertOptions& options, Findings& findings,
             Progress& progress, ConvertReport& report)
      : model_(model),
        options_(options),
        findings_(findings),
        report_(report),
        plan_(make_plan(model, options, findings)),
        work_(plan_, fingerprint(plan_, model),
              {options.on_overflow, findings.policy().allows(Code::zero_scale)}, options.sync),
        filler_(plan_, options, findings, progress),
        share_(share_of(plan_, options.part.value_or(Part{}))) {}

  void run() {
    const auto obstacles = find_obstacles(plan_);
    refuse_irreplaceable(plan_, obstacles, model_.checkpoint);
    if (findings_.failed()) {
      const bool in_the_way = !obstacles.empty() && !options_.overwrite &&
                              !looks_finished(plan_, obstacles) && !is_publishing(work_);
      if (in_the_way) refuse_obstacles(plan_, obstacles);
      return;
    }
    describe_plan();
    if (options_.dry_run) return rehearse();

    for (int attempt = 1; attempt <= most_attempts; ++attempt) {
      try {
        advance();
        return record_outcome();
      } catch (const Overtaken&) {
        check_interrupt();
      } catch (...) {
        work_.remove_if_unused();
        record_outcome();
        throw;
      }
    }
    work_.remove_if_unused();
    fail(Code::io_error, {plan_.folder.string()},
         "its files keep changing or vanishing; is another program working in it?");
  }

 private:
  // Each new attempt follows a step forward by some other run.
  static constexpr int most_attempts = 50;

  void describe_plan() {
    report_.planned = true;
    report_.summary = plan_.summary;
    for (const PlannedFile& file : plan_.files) {
      const bool shard = file.role == PlannedFile::Role::shard;
      report_.files.push_back({file.name.string(), file.size, file.tensors.size(), shard});
      if (shard) ++report_.shards_total;
    }
    report_.shards_missing = report_.shards_total;
    if (plan_.single_file) return;
    for (const Path& name : model_.checkpoint.left_behind)
      report_.left_behind.push_back(name.string());
  }

  void rehearse() {
    const auto obstacles = find_obstacles(plan_);
    if (!obstacles.empty() && !is_publishing(work_) && destination_is_done(obstacles))
      return record_outcome();
    warn_of_other_work();
    check_space(unfinished(share_));
    record_outcome();
  }

  void advance() {
    // Look first, ask second: files seen while another run publishes are that run's.
    const auto obstacles = find_obstacles(plan_);
    if (is_publishing(work_)) {
      finish_publishing(plan_, work_, options_.overwrite);
      rolled_forward_ = true;
      throw Overtaken{};  // What was found there earns no trust until it has been compared.
    }
    if (!obstacles.empty() && destination_is_done(obstacles)) return clean_up();

    warn_of_other_work();
    work_.remove_stale_scratch();
    const std::vector<size_t> shards = unfinished(share_);
    note_reuse(share_.size() - shards.size());
    check_space(shards);
    write(shards);

    if (!unfinished(share_of(plan_, {})).empty()) {
      if (!options_.part || is_publishing(work_) || find_obstacles(plan_) != obstacles)
        throw Overtaken{};
      return work_.remove_if_unused();
    }
    write(unfinished(all_files()));
    publish();
  }

  /// Returns false if the obstacles may be replaced; throws if they may not.
  bool destination_is_done(const std::vector<Obstacle>& obstacles) {
    const bool replacing = options_.overwrite && !work_.finished().empty() && !rolled_forward_;
    if (!replacing && looks_finished(plan_, obstacles)) {
      // If only another share differs, it is still up to this part to replace its own.
      std::vector<size_t> files = options_.overwrite ? share_of(plan_, {}) : share_;
      for (size_t i = report_.shards_total; i < plan_.files.size(); ++i) files.push_back(i);
      if (filler_.matches_destination(files)) {
        report_.published = true;
        report_.already_done = !rolled_forward_ && filler_.bytes_written() == 0;
        return true;
      }
    }
    if (options_.overwrite) return false;
    if (!options_.dry_run && (is_publishing(work_) || find_obstacles(plan_) != obstacles))
      throw Overtaken{};
    refuse_obstacles(plan_, obstacles);
  }

  std::vector<size_t> all_files() const {
    std::vector<size_t> files(plan_.files.size());
    std::iota(files.begin(), files.end(), 0);
    return files;
  }

  std::vector<size_t> unfinished(std::vector<size_t> files) const {
    const auto finished = work_.finished();
    std::erase_if(files, [&](size_t file) { return finished.contains(file); });
    return files;
  }

  void warn_of_other_work() {
    if (std::exchange(warned_, true)) return;
    for (const Path& other : work_.others()) {
      const bool now = options_.overwrite && !options_.dry_run;
      findings_.add(Code::other_work, {other.string()},
                    "unfinished work of other options or sources is not used, and {}",
                    now ? "has been removed" : "will be removed after publishing");
      if (now) remove_quietly(other);
    }
  }

  void note_reuse(u64 count) {
    if (filler_.bytes_written() > 0 || report_.shards_reused > 0) return;
    report_.shards_reused = count;
    for (const auto& [file, finished] : work_.finished()) {
      if (!finished.relaxed) continue;
      findings_.add(Code::relaxed_shard, {(plan_.folder / plan_.files[file].name).string()},
                    "an earlier run finished this shard, and met overflow or a zero scale in it");
    }
  }

  void check_space(const std::vector<size_t>& shards) {
    const bool checked = report_.bytes_free.has_value();
    report_.bytes_needed = 0;
    for (const size_t file : shards) report_.bytes_needed += plan_.files[file].size;
    for (const size_t file : unfinished(all_files()))
      report_.bytes_needed += file < report_.shards_total ? 0 : plan_.files[file].size;
    report_.bytes_free = free_space(plan_.folder);
    if (checked || !report_.bytes_free || report_.bytes_needed <= *report_.bytes_free) return;

    Finding finding =
        make_finding(Code::low_space, {plan_.folder.string()},
                     "{} are needed, but only {} are free; make room, or pass --allow low-space",
                     human_bytes(report_.bytes_needed), human_bytes(*report_.bytes_free));
    if (!findings_.policy().allows(Code::low_space)) throw Error(std::move(finding));
    findings_.add(std::move(finding));
  }

  void write(const std::vector<size_t>& files) {
    if (files.empty()) return;
    try {
      work_.create();
    } catch (const Error& error) {
      if (error.finding().code != Code::not_found) throw;
      throw Overtaken{};
    }
    filler_.write(files, work_);
  }

  void publish() {
    for (const auto& [file, finished] : work_.finished()) {
      if (options_.sync && !finished.synced) sync_path(work_.path() / finished.name);
    }
    model_.checkpoint.check_unchanged();
    const auto obstacles = find_obstacles(plan_);
    refuse_irreplaceable(plan_, obstacles, model_.checkpoint);
    check_interrupt();  // From here on, finishing is quicker than stopping.
    if (!obstacles.empty() && !options_.overwrite) throw Overtaken{};
    if (!begin_publishing(work_)) throw Overtaken{};
    rolled_forward_ = true;
    if (!finish_publishing(plan_, work_, options_.overwrite)) throw Overtaken{};
    report_.published = true;
    clean_up();
  }

  void clean_up() {
    // A part has compared only its share, and the other jobs may be replacing theirs.
    if (options_.part && !rolled_forward_) return work_.remove_if_unused();
    remove_quietly(work_.path());
    if (report_.already_done) return warn_of_other_work();
    for (const Path& other : work_.others()) remove_quietly(other);
  }

  void record_outcome() {
    report_.bytes_written = filler_.bytes_written();
    report_.engine = filler_.engine_report();
    const bool all_done = report_.published || is_publishing(work_);
    report_.shards_missing = all_done ? 0 : unfinished(share_of(plan_, {})).size();
  }

  const Model& model_;
  const ConvertOptions& options_;
  Findings& findings_;
  ConvertReport& report_;
  const Plan plan_;
  WorkFolder work_;
  Filler filler_;
  const std::vector<size_t> share_;
  bool rolled_forward_ = false;
  bool warned_ = false;
};

}  // namespace

void convert(const ConvertOptions& options, Findings& findings, Progress& progress,
             ConvertReport& report) {
  refuse_same_path(options.source, options.destination);
  ModelOptions model_options = options.model;
  model_options.source.destination = options.destination;
  ModelLoader loader(model_options, findings);
  const auto model = loader.load(options.source);
  loader.finish();
  refuse_member_of_source(options.destination, *model);
  if (!model->sets.empty()) Conversion(*model, options, findings, progress, report).run();
}

}  // namespace unquant
