#include "engine/encode/trial.h"

#include <deque>

#include "engine/encode/work.h"
#include "engine/view.h"

namespace unquant::encode {
namespace {

/// They are fixed, so that every run and every `--part` job tries the same strip.
constexpr ReadLimits trial_limits{.chunk_rows = 64, .batch_bytes = 16 * MiB};

/// Of a strip whose groups are no wider.
constexpr u64 tried_columns = 1024;

u64 tried_strip(const Work& work) { return (work.tiling.strips() - 1) / 2; }

void survey(Work& work, bool whole, Reader& reader, Encoder& encoder) {
  const u64 first = whole ? 0 : tried_strip(work);
  for (u64 strip = first; strip < (whole ? work.tiling.strips() : first + 1); ++strip) {
    const Visit visit{work.weight, work.tiling, work.settled, work.tiling.strip(strip),
                      reader,      nullptr,     nullptr};
    encoder.survey(visit, encoder.spare, work.survey);
  }
  work.note_surveyed(0);
}

}  // namespace

bool needs_whole_weight(const Encoding& weight) {
  // A search has a power of two as its global scale, and any of those gives the same values.
  const Work work(weight, trial_limits);
  return work.surveys_groups() || (work.moves_global_scale() && !weight.scheme.searches);
}

UpdateTrial try_update(const Encoding& weight, const Policy& policy) {
  const bool whole = needs_whole_weight(weight);
  Reader reader(trial_limits);
  Encoder encoder(policy);
  std::deque<Work> works;
  Work& work = works.emplace_back(weight, trial_limits);
  for (const Encoding* sibling : weight.siblings) {
    if (whole && sibling != &weight) works.emplace_back(*sibling, trial_limits);
  }
  for (Work& each : works) each.begin(nullptr);
  if (work.moves_global_scale() || work.surveys_groups()) {
    work.siblings = std::make_shared<std::vector<Work*>>();
    for (Work& each : works) {
      survey(each, whole, reader, encoder);
      work.siblings->push_back(&each);
    }
    work.settle();
  }

  Strip strip = work.tiling.strip(tried_strip(work));
  if (tried_columns % weight.recipe().block_columns == 0)
    strip.rect.columns = std::min(strip.rect.columns, tried_columns);
  const auto round = [&](const Encoding& values) {
    const Visit visit{values, work.tiling, work.settled, strip, reader, nullptr, nullptr};
    encoder.load(visit, encoder.spare);
    return encoder.preview(visit, encoder.spare);
  };
  const std::vector<Rounded> after = round(weight);
  OutputTensor untuned = *weight.sources.front().dense;
  untuned.updates.clear();
  Encoding plain = weight;
  plain.sources.front().dense = &untuned;
  const std::vector<Rounded> before = round(plain);

  const double times =
      static_cast<double>(weight.recipe().units()) / static_cast<double>(after.size());
  UpdateTrial trial;
  for (size_t i = 0; i < after.size(); ++i) {
    const double update = double{after[i].exact} - before[i].exact;
    const double product = times * update * (double{after[i].rounded} - before[i].rounded);
    trial += {times * update * update, product, product * product};
  }
  return trial;
}

}  // namespace unquant::encode
