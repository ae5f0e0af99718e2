// What a run does about a DEST on a mount, in every situation that there is.
#include "output/mount_decision.h"

#include "support/catch.h"

namespace unquant {
namespace {

using Announcement = MountSituation::Announcement;
using Existing = Situation::Existing;
using Work = Situation::Work;

void for_every_mount_situation(const auto& check) {
  for (int number = 0; number < 4 * 5 * 3 * 3 * 256; ++number) {
    CAPTURE(number);
    auto digit = [rest = number](int choices) mutable {
      return std::exchange(rest, rest / choices) % choices;
    };
    const MountSituation now{static_cast<Existing>(digit(4)),
                             static_cast<Work>(digit(5)),
                             static_cast<Placing>(digit(3)),
                             static_cast<Announcement>(digit(3)),
                             digit(2) != 0,
                             digit(2) != 0,
                             digit(2) != 0,
                             digit(2) != 0,
                             digit(2) != 0,
                             digit(2) != 0,
                             digit(2) != 0,
                             digit(2) != 0};
    check(now, decide(now));
  }
}

TEST_CASE("on a mount, success needs a comparison, or every file placed and nothing else there") {
  for_every_mount_situation([](const MountSituation& now, MountStep step) {
    if (step == MountStep::finish) CHECK(now.unclaimed == Existing::same_bytes);
    if (step == MountStep::seal) CHECK((now.all_placed && now.unclaimed == Existing::none));
  });
}

TEST_CASE("on a mount, DEST changes only after an announcement, with no rival left") {
  for_every_mount_situation([](const MountSituation& now, MountStep step) {
    if (step >= MountStep::hesitate) CHECK(now.announcement == Announcement::standing);
    if (step == MountStep::evict) CHECK(now.hesitated);
    if (step >= MountStep::clear) CHECK((!now.rivals && !now.taken));
    if (step >= MountStep::write) CHECK(!now.obstructed);
    if (step == MountStep::announce && now.rivals) CHECK(now.announcement == Announcement::none);
  });
}

TEST_CASE("on a mount, a run without --overwrite leaves no trace beside unclaimed files") {
  for_every_mount_situation([](const MountSituation& now, MountStep step) {
    if (!now.overwrite && now.unclaimed != Existing::none) CHECK(step <= MountStep::compare);
  });
}

TEST_CASE("where files can be renamed, DEST is left alone until all are written") {
  for_every_mount_situation([](const MountSituation& now, MountStep step) {
    if (now.placing == Placing::unknown) CHECK(step <= MountStep::probe);
    if (now.placing == Placing::by_renaming && step > MountStep::stage)
      CHECK((now.work == Work::done && step != MountStep::write));
    if (now.part && step == MountStep::wait) FAIL("a job never waits for another");
  });
}

/// Two shards and a config, of which a job has the first shard.
struct Job {
  Job() {
    for (const char* name :
         {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "config.json"}) {
      plan.files.emplace_back().name = name;
    }
    plan.files.back().role = FileRole::config;
    options.share = {0, 2};
    memory.placing = Placing::in_place;
  }

  MountAssessment assessment() const {
    return assess(plan, std::array{size_t{0}}, options, state, memory);
  }

  Plan plan;
  DeliveryOptions options;
  MountState state;
  MountMemory memory;
};

TEST_CASE_METHOD(Job, "a job clears the config and its own shard, and the last one clears all") {
  for (const PlannedFile& file : plan.files) state.unclaimed.push_back({file.name, {}});
  CHECK(assessment().obstacles == std::vector{state.unclaimed[0], state.unclaimed[2]});
  state.placed = {{0, {}}, {1, {}}};
  state.unclaimed = {{"model.safetensors", {}}};
  CHECK(assessment().obstacles == state.unclaimed);
}

TEST_CASE_METHOD(Job, "a claim is taken over only if it was there when the run came") {
  state.claimed = state.under_way = {0};
  state.turns = memory.known_turns = {{0, 1}};
  CHECK(assessment().next == std::vector<size_t>{0});
  state.turns[0] = 2;
  CHECK(decide(assessment().situation) == MountStep::leave_to_others);
  options.share.reset();
  CHECK(decide(assessment().situation) == MountStep::wait);
}

TEST_CASE_METHOD(Job, "staged files are of no use to a run that cannot rename") {
  state.staged = {{0, {}}};
  CHECK(assessment().finished.empty());
  memory.placing = Placing::by_renaming;
  CHECK(assessment().finished.size() == 1);
}

TEST_CASE("a marker's name is read back, and no other name is taken for one") {
  for (const char* name : {"r0.finished", "r12.a_1-2-f.placing", "r0.3.0.a_1-2-f.staged+inf",
                           "r1.3.2.claim", "r1.3.2.closed+inf+zero-scale", "r1.3.2.w.closed"}) {
    CHECK(parse_marker(name).value().text() == name);
  }
  for (const char* name : {"", "r", "r0", "r0.", "0+inf", "r01.finished", "r0.claim", "r0.3.claim",
                           "r0.x.1.claim", "r0.1.1.finished", "r0..placing", "r0.1.1.w.w.closed"}) {
    CHECK_FALSE(parse_marker(name));
  }
}

TEST_CASE("only the last round says whether the work in a folder is over") {
  using Names = std::vector<std::string>;
  CHECK(last_round(Names{"r0.1.0.claim", "r0.finished"}).ended);
  CHECK(last_round(Names{"r10.abandoned", "r9.1.0.claim"}).ended);
  CHECK_FALSE(last_round(Names{"r0.finished", "r1.w.probe"}).ended);
  CHECK_FALSE(last_round(Names{"0", "1+inf"}).ended);
  CHECK_FALSE(last_round({}).ended);
}

}  // namespace
}  // namespace unquant
