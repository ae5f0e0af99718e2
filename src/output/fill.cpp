#include "output/fill.h"

#include <cstring>
#include <numeric>
#include <unordered_set>

#include "base/threads.h"
#include "container/assembly.h"
#include "storage/output_file.h"

namespace unquant {
namespace {

/// For ranges that arrive before their turn to be hashed: one for each connection.
constexpr u64 usual_spare_bytes = 64 * MiB;

void for_each_source_tensor(const PlannedFile& file, const auto& visit) {
  for (const View& view : file.tensors) {
    for_each_field(view, [&]<class Value>(const char* /*name*/, const Value& value) {
      if constexpr (std::is_same_v<Value, StoredTensor>) visit(value);
    });
  }
}

bool is_rounded_twice(const Tallies::value_type& entry) {
  constexpr double noise_of_f32 = 1e-6;
  const auto& [weight, tally] = entry;
  return !weight->has_reference && weight->sources.front().dense->quantized() &&
         tally.relative_error() > noise_of_f32;
}

/// The files that a planned file is made from.
std::set<const Input*> sources_of(const PlannedFile& file) {
  std::set<const Input*> sources;
  if (file.original) sources.insert(file.original.get());
  const Input* last = nullptr;
  for_each_source_tensor(file, [&](const StoredTensor& tensor) {
    if (std::exchange(last, tensor.file) == tensor.file) return;
    for_each_file(tensor, [&](const Input& source, u64 /*bytes*/) { sources.insert(&source); });
  });
  return sources;
}

/// Holds the Hub's files to their hashes, as the shards that are made from them are finished.
class SourceHashes {
 public:
  /// Chooses the files of which these shards need nearly every byte. Any other would cost a
  /// download.
  SourceHashes(std::span<const PlannedFile* const> shards, const Resources& resources);

  /// Call it before a shard counts as finished, from any thread. Throws `Error` if the shard is the
  /// last to need some file, and that has another hash than the Hub lists.
  void finish(const PlannedFile& shard);

 private:
  std::mutex mutex_;
  std::map<const Input*, size_t> shards_to_come_;
};

SourceHashes::SourceHashes(std::span<const PlannedFile* const> shards, const Resources& resources) {
  std::unordered_set<const StoredTensor*> counted;
  std::map<const Input*, u64> needed;
  for (const PlannedFile* shard : shards) {
    bool any_listed = false;
    for (const Input* file : sources_of(*shard)) {
      if (file->hash_state() != Input::HashState::unchecked) continue;
      ++shards_to_come_[file];
      any_listed = true;
    }
    if (!any_listed) continue;
    for_each_source_tensor(*shard, [&](const StoredTensor& tensor) {
      // Its entry in the header has been read too.
      if (!counted.insert(&tensor).second) return;
      for_each_file(tensor, [&](const Input& file, u64 bytes) {
        needed[&file] += bytes + tensor.name.size() + 80;
      });
    });
  }

  // A little may be left over, such as the tensors that conversion drops.
  std::erase_if(shards_to_come_, [&](const auto& entry) {
    const u64 size = entry.first->size();
    return needed[entry.first] + std::max(size / 10, 64 * KiB) < size;
  });
  const u64 limit = resources.memory_limit(4 * usual_spare_bytes);
  for (const auto& [file, count] : shards_to_come_)
    file->expect_whole(limit > 0 ? std::min(limit / 8, usual_spare_bytes) : usual_spare_bytes);
}

void SourceHashes::finish(const PlannedFile& shard) {
  if (shards_to_come_.empty()) return;
  for (const Input* file : sources_of(shard)) {
    std::unique_lock lock(mutex_);
    const auto waiting = shards_to_come_.find(file);
    if (waiting == shards_to_come_.end() || --waiting->second > 0) continue;
    lock.unlock();
    file->check_hash();
  }
}

/// Stops the workers at the first byte of DEST that is not as planned.
struct Differs {};

constexpr std::string_view zero_scale_tag = "zero-scale";
constexpr std::string_view non_finite_tag = "non-finite";

std::string_view overflow_tag(OnOverflow choice) {
  return choice == OnOverflow::saturate ? "saturate" : "inf";
}

void add_tags(const Anomalies& seen, OnOverflow on_overflow, Tags& tags) {
  if (seen.overflows > 0) tags.emplace(overflow_tag(on_overflow));
  if (seen.zero_scales > 0) tags.emplace(zero_scale_tag);
  if (seen.nans + seen.infinities > 0) tags.emplace(non_finite_tag);
}

Writing choose_writing(const Plan& plan, std::span<const size_t> files, Medium medium,
                       const DeliveryOptions& options) {
  u64 bytes = 0;
  u64 tensors = 0;
  for (const size_t file : files) {
    bytes += plan.files[file].size;
    tensors += plan.files[file].tensors.size();
  }
  if (medium == Medium::mount) return Writing::in_order;

  // What need not be synced is written sooner to the page cache.
  const IoMethod method = options.io;
  const bool direct = method == IoMethod::direct || (method == IoMethod::automatic && options.sync);
  if (medium == Medium::disk && direct && bytes >= files.size() * least_direct_bytes)
    return Writing::direct;
  return bytes < tensors * small_tensor_bytes ? Writing::gathered : Writing::anywhere;
}

Finding out_of_range_finding(const View& view, const Anomalies& seen) {
  return make_finding(Code::out_of_range, view.tensor->location(),
                      "{} of {} overflowed {} and became {}", count_of(seen.overflows, "value"),
                      quote(view.tensor->name), dtype_name(view.output.dtype),
                      view.output.saturate ? "its largest value" : "infinite");
}

/// A file made from a source that changed meanwhile must never count as finished.
void check_sources(const PlannedFile& file) {
  for (const Input* source : sources_of(file)) source->check_unchanged();
}

}  // namespace

std::vector<std::string> unchecked_sources(const Plan& plan, std::span<const size_t> shards) {
  using enum Input::HashState;
  std::set<std::string> paths;
  for (const size_t shard : shards) {
    for (const Input* file : sources_of(plan.files[shard])) {
      if (file->hash_state() == unknown || file->hash_state() == unchecked)
        paths.insert(file->path());
    }
  }
  return {paths.begin(), paths.end()};
}

Tags relaxed_checks(const DeliveryOptions& options, const Policy& policy) {
  Tags tags;
  if (policy.tolerates(Code::non_finite)) tags.emplace(non_finite_tag);
  if (options.on_overflow != OnOverflow::error && policy.tolerates(Code::out_of_range))
    tags.emplace(overflow_tag(options.on_overflow));
  if (policy.allows(Code::zero_scale)) tags.emplace(zero_scale_tag);
  return tags;
}

class Filler::Target {
 public:
  virtual ~Target() = default;
  virtual void put(u64 offset, std::span<const u8> bytes) = 0;
  virtual void finish(const Tags& relaxed) = 0;
};

class Filler::WrittenTarget final : public Target {
 public:
  WrittenTarget(const Workplace& work, size_t file, Medium medium, u32 permissions)
      : work_(work), position_(file), path_(work.claim(file)) {
    file_.emplace(path_, medium, work.sync(), permissions);
  }
  ~WrittenTarget() override {
    gathered_.reset();
    file_.reset();  // An object store deletes no file that is open.
    if (!committed_) work_.abandon(path_, position_);
  }

  const Path& path() const { return path_; }

  void gather(u64 size, BlockPool& pool, Medium medium, bool direct) {
    if (direct) file_->go_direct(size);
    const bool in_order = medium == Medium::mount;
    gathered_.emplace(*file_, size, pool, direct ? direct_writers : u64{in_order}, in_order);
  }

  void put(u64 offset, std::span<const u8> bytes) override {
    gathered_ ? gathered_->put(offset, bytes) : file_->write(offset, bytes);
  }

  void finish(const Tags& relaxed) override {
    if (gathered_) gathered_->flush();
    file_->finish();
    work_.commit(path_, position_, relaxed);
    committed_ = true;
  }

 private:
  const Workplace& work_;
  size_t position_;
  Path path_;
  std::optional<OutputFile> file_;
  std::optional<GatheredFile> gathered_;
  bool committed_ = false;
};

class Filler::ComparedTarget final : public Target {
 public:
  explicit ComparedTarget(const Path& path) : file_(open_input(path, find_file(path))) {}

  void put(u64 offset, std::span<const u8> bytes) override {
    if (offset + bytes.size() > file_->size()) throw Differs{};
    thread_local Buffer existing;
    for (u64 done = 0; done < bytes.size(); done += cpu_chunk_bytes) {
      const u64 size = std::min(cpu_chunk_bytes, bytes.size() - done);
      file_->read(offset + done, {existing.reserve(size), size});
      if (std::memcmp(existing.data(), &bytes[done], size) != 0) throw Differs{};
    }
  }

  void finish(const Tags& /*relaxed*/) override {
    file_->check_unchanged();
    if (file_->size() > GiB) file_->release(0, file_->size());
  }

 private:
  std::unique_ptr<Input> file_;
};

void Filler::write(std::span<const size_t> files, const Workplace& work) {
  const Medium medium = medium_of(plan_.folder);
  const Writing writing = choose_writing(plan_, files, medium, options_);
  std::vector<Path> paths(plan_.files.size());
  const Opener create = [&](size_t file, BlockPool* pool) {
    auto target =
        std::make_unique<WrittenTarget>(work, file, medium, plan_.files[file].permissions);
    paths[file] = target->path();
    work.confirm();
    const u64 size = plan_.files[file].size;
    const bool direct = writing == Writing::direct &&
                        std::min(size, engine_->budget().block_bytes) >= least_direct_bytes;
    if (pool) target->gather(size, *pool, medium, direct);
    return target;
  };
  try {
    fill(files, writing, create);
  } catch (const Error& error) {
    if (error.finding().code != Code::hash_mismatch) throw;
    // The next run would take these shards over, and so never read enough of the file to check it.
    for (const size_t file : files) {
      const auto is_damaged = [&](const Input* source) {
        return source->path() == error.finding().location.file;
      };
      if (!paths[file].empty() && std::ranges::any_of(sources_of(plan_.files[file]), is_damaged))
        work.retract(paths[file], file);
    }
    throw;
  }
  for (const size_t file : files) bytes_written_ += plan_.files[file].size;
}

std::optional<bool> Filler::matches_destination(std::span<const size_t> files) {
  try {
    fill(files, Writing::anywhere, [&](size_t file, BlockPool* /*pool*/) {
      return std::make_unique<ComparedTarget>(plan_.folder / plan_.files[file].name);
    });
    return true;
  } catch (const Differs&) {
    return false;
  } catch (const Error& error) {
    const Code code = error.finding().code;
    if (code != Code::not_found && code != Code::source_changed) throw;
    for (const size_t file : files) check_sources(plan_.files[file]);
    return std::nullopt;  // The sources are as they were, so it is DEST that changed.
  }
}

void Filler::fill(std::span<const size_t> files, Writing writing, const Opener& open) {
  struct OpenShard {
    size_t file = 0;
    std::mutex mutex;
    std::unique_ptr<Target> target;  // Open only from its first chunk to its last.
    std::exception_ptr failure;      // To open it.
    u64 missing = 0;
    Tags relaxed;
    AnomalyLog anomalies;
    Tallies tallies;
    std::vector<u64> offsets;  // Of the views of its list.
  };
  std::optional<BlockPool> pool;  // Outlives the shards.
  std::deque<OpenShard> shards;
  std::vector<const PlannedFile*> planned;
  std::vector<ViewList> lists;
  std::vector<size_t> others;
  for (const size_t position : files) {
    const PlannedFile& file = plan_.files[position];
    if (file.original || file.size == file.text.size()) {
      others.push_back(position);
      continue;
    }
    shards.emplace_back().file = position;
    shards.back().missing = file.size - file.text.size();
    planned.push_back(&file);
    std::vector<size_t> order(file.tensors.size());
    std::iota(order.begin(), order.end(), 0);
    if (writing == Writing::in_order)
      std::ranges::stable_sort(order, {}, [&](size_t i) { return file.offsets[i]; });
    ViewList& list = lists.emplace_back();
    list.reserve(order.size());
    for (const size_t i : order) {
      list.push_back(file.tensors[i]);
      shards.back().offsets.push_back(file.offsets[i]);
    }
  }

  Workload workload(lists);
  workload.writing = writing;
  if (!engine_) engine_.emplace(options_.resources, workload, findings_);
  engine_->budget_for(workload);
  // Side files on the web come at once, since each costs round trips. The rest keep their order.
  const auto in_order = std::stable_partition(others.begin(), others.end(), [&](size_t position) {
    const PlannedFile& file = plan_.files[position];
    return file.role == FileRole::side_file && file.original &&
           file.original->medium() == Medium::web;
  });
  const auto fill_other = [&](size_t file) {
    fill_without_tensors(plan_.files[file], *open(file, nullptr));
  };
  for_each_in_parallel(static_cast<u64>(in_order - others.begin()), far_readers,
                       [&](u64 i) { fill_other(others[i]); });
  std::for_each(in_order, others.end(), fill_other);
  if (lists.empty()) return;
  const Budget& budget = engine_->budget();
  if (budget.blocks > 0) pool.emplace(budget.block_bytes, budget.blocks);
  progress_.done = 0;
  progress_.total = workload.dense_bytes;
  SourceHashes hashes(planned, options_.resources);

  engine_->stream(lists, [&](Chunk chunk) {
    if (chunk.bytes.empty())
      return;  // An empty tensor's turn may come after its shard is finished.
    if (chunk.view.verbatim && !chunk.view.encoding)
      chunk.anomalies += find_stored_anomalies(chunk.view, chunk.bytes);
    check(chunk);
    OpenShard& shard = shards[chunk.list];
    shard.anomalies.add(chunk);
    const PlannedFile& file = plan_.files[shard.file];
    std::unique_lock lock(shard.mutex);
    // A second try at opening would claim the file anew.
    if (shard.failure) std::rethrow_exception(shard.failure);
    if (!shard.target) {
      progress_.begin_shard(file.name.string());
      try {
        shard.target = open(shard.file, pool ? &*pool : nullptr);
        shard.target->put(0, bytes_of(file.text));
      } catch (...) {
        shard.failure = std::current_exception();
        throw;
      }
    }
    lock.unlock();

    shard.target->put(
        shard.offsets[chunk.item] + chunk.begin * dtype_width(chunk.view.output.dtype),
        chunk.bytes);
    progress_.done.fetch_add(chunk.bytes.size(), std::memory_order_relaxed);

    lock.lock();
    add_tags(chunk.anomalies, options_.on_overflow, shard.relaxed);
    if (chunk.tally) shard.tallies[chunk.view.encoding] += *chunk.tally;
    shard.missing -= chunk.bytes.size();
    if (shard.missing > 0) return;
    check_sources(file);
    hashes.finish(file);
    shard.target->finish(shard.relaxed);
    shard.target.reset();
    report(shard.file, shard.anomalies, shard.tallies);
  });
}

void Filler::fill_without_tensors(const PlannedFile& file, Target& target) {
  target.put(0, bytes_of(file.text));
  std::vector<u8> piece;
  for (u64 done = 0; file.original && done < file.size; done += piece.size()) {
    check_interrupt();
    piece.resize(std::min(is_far(file.original->medium()) ? large_read_bytes : cpu_chunk_bytes,
                          file.size - done));
    file.original->read(done, piece);
    target.put(done, piece);
  }
  check_sources(file);
  target.finish({});
}

void Filler::check(const Chunk& chunk) const {
  const View& view = chunk.view;
  if (plan_.encodes && !view.verbatim) {
    check_dense_values(view, chunk.anomalies, findings_.policy());
    if (chunk.anomalies.nans + chunk.anomalies.infinities > 0) fail_not_finite(*view.tensor);
  }
  if (chunk.anomalies.zero_scales > 0 && !findings_.policy().allows(Code::zero_scale)) {
    throw Error(zero_scale_finding(*view.tensor));
  }
  if (chunk.anomalies.overflows > 0 && options_.on_overflow == OnOverflow::error) {
    throw Error(overflow_finding(
        *view.tensor, chunk.anomalies.f32_overflows > 0 ? DType::F32 : view.output.dtype));
  }
  // Under --strict these warnings end the run, which need not write the rest first.
  const Policy& policy = findings_.policy();
  if (chunk.anomalies.overflows > 0 && !policy.tolerates(Code::out_of_range))
    throw Error(out_of_range_finding(view, chunk.anomalies));
  if (chunk.anomalies.nans + chunk.anomalies.infinities > 0 && !policy.tolerates(Code::non_finite))
    throw Error(non_finite_finding(*view.tensor, chunk.anomalies));
}

void Filler::report(size_t file, const AnomalyLog& log, const Tallies& tallies) {
  const std::lock_guard lock(mutex_);
  // A file that was compared may be written afterwards.
  if (!reported_.insert(file).second) return;
  tallies_.insert(tallies.begin(), tallies.end());
  if (!warned_of_rounding_ && std::ranges::any_of(tallies, is_rounded_twice)) {
    warned_of_rounding_ = true;
    findings_.add(
        Code::rounded_twice, {},
        "the source is quantized itself, so its own loss comes on top of the error that is "
        "reported here; start from the dense release if there is one");
  }
  bool has_zero_scales = false;
  for (const auto& [view, seen] : log.entries()) {
    has_zero_scales |= seen.zero_scales > 0;
    if (seen.zero_scales > 0 && !plan_.encodes) findings_.add(zero_scale_finding(*view.tensor));
    if (seen.nans + seen.infinities > 0) findings_.add(non_finite_finding(*view.tensor, seen));
    if (seen.overflows > 0) findings_.add(out_of_range_finding(view, seen));
  }
  // An encoded weight has two inputs, and either may have had the scale.
  if (has_zero_scales && plan_.encodes) {
    findings_.add(Code::zero_scale, {plan_.files[file].name.string()},
                  "it is made from weights that have a scale of zero");
  }
}

std::optional<EngineReport> Filler::engine_report() const {
  return engine_ ? std::optional(engine_->report()) : std::nullopt;
}

}  // namespace unquant
