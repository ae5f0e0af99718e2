// What a run does about DEST, in every situation that there is.
#include "output/decision.h"

#include "support/catch.h"

namespace unquant {
namespace {

using Existing = Situation::Existing;
using Work = Situation::Work;
using Publishing = Situation::Publishing;

void for_every_situation(const auto& check) {
  for (int existing = 0; existing <= static_cast<int>(Existing::different); ++existing) {
    for (int work = 0; work <= static_cast<int>(Work::done); ++work) {
      for (int publishing = 0; publishing <= static_cast<int>(Publishing::broken); ++publishing) {
        for (int flags = 0; flags < 16; ++flags) {
          CAPTURE(existing, work, publishing, flags);
          const Situation now{static_cast<Existing>(existing),
                              static_cast<Work>(work),
                              static_cast<Publishing>(publishing),
                              (flags & 1) != 0,
                              (flags & 2) != 0,
                              (flags & 4) != 0,
                              (flags & 8) != 0};
          check(now, decide(now));
        }
      }
    }
  }
}

TEST_CASE("success needs DEST to be known byte for byte, with no attempt under way") {
  for_every_situation([](const Situation& now, Step step) {
    CHECK((step == Step::finish) ==
          (now.existing == Existing::same_bytes && now.publishing == Publishing::none));
  });
}

TEST_CASE("without --overwrite nothing that exists is moved or replaced") {
  for_every_situation([](const Situation& now, Step step) {
    if (now.overwrite) {
      CHECK(step != Step::refuse);
      return;
    }
    CHECK(step != Step::clear);
    if (step == Step::move_in) CHECK(now.publishing == Publishing::moving);
    const bool heads_for_dest = step >= Step::write_shards && step <= Step::announce;
    if (heads_for_dest || step == Step::evict_rivals || step == Step::commit)
      CHECK(now.existing == Existing::none);
  });
}

TEST_CASE(
    "DEST changes only after every rival is evicted, and new files come only after old ones go") {
  for_every_situation([](const Situation& now, Step step) {
    if (step == Step::clear || step == Step::commit) {
      CHECK(now.publishing == Publishing::clearing);
      CHECK_FALSE(now.rivals);
    }
    if (step == Step::commit && !now.single_file) CHECK(now.existing == Existing::none);
    if (step == Step::clear) CHECK_FALSE(now.single_file);
    if (step == Step::move_in)
      CHECK((now.publishing == Publishing::moving || now.publishing == Publishing::blocked));
  });
}

TEST_CASE("only finished work is announced, and never while an attempt of the same plan exists") {
  for_every_situation([](const Situation& now, Step step) {
    if (step == Step::announce) CHECK(now.work == Work::done);
    if (step == Step::leave_to_others) CHECK(now.work == Work::share_done);
    if (step >= Step::compare && step <= Step::announce) CHECK(now.publishing == Publishing::none);
  });
}

TEST_CASE("a rival, which may be dead, never stops a run") {
  for_every_situation([](const Situation& now, Step step) {
    Situation alone = now;
    alone.rivals = false;
    CHECK((step == decide(alone) || step == Step::evict_rivals));
  });
}

TEST_CASE("files that may be the finished job are compared before they are refused") {
  for_every_situation([](const Situation& now, Step step) {
    if (now.existing == Existing::same_sizes && now.publishing == Publishing::none &&
        !now.overwrite)
      CHECK(step == Step::compare);
  });
}

/// Two shards and a config, of 10, 20 and 30 bytes.
struct Assessing {
  Plan plan;
  DestinationState state;
  RunMemory memory;

  Assessing() {
    for (const char* name : {"one", "two", "config"}) {
      PlannedFile& file = plan.files.emplace_back();
      file.name = name;
      file.size = 10 * plan.files.size();
    }
    plan.files.back().role = FileRole::config;
  }

  void put(size_t file, u64 inode = 1) {
    state.existing.push_back(
        {plan.files[file].name, FileInfo{FileInfo::Kind::file, 0, inode, plan.files[file].size}});
  }

  Situation now() const { return assess(plan, std::array<size_t, 1>{0}, false, state, memory); }
};

TEST_CASE_METHOD(Assessing, "a comparison holds only while the files are the same ones") {
  put(0);
  put(1);
  CHECK(now().existing == Existing::different);
  put(2);
  CHECK(now().existing == Existing::same_sizes);
  memory.verdict = {state.existing, true};
  CHECK(now().existing == Existing::same_bytes);
  state.existing.pop_back();
  put(2, 7);
  CHECK(now().existing == Existing::same_sizes);
}

TEST_CASE_METHOD(Assessing, "work advances through the share, the shards and the rest") {
  CHECK(now().work == Work::empty);
  for (const Work expected : {Work::share_done, Work::shards_done, Work::done}) {
    state.finished.try_emplace(state.finished.size());
    CHECK(now().work == expected);
  }
  state.finished.erase(0);
  CHECK(now().work == Work::begun);
}

TEST_CASE_METHOD(Assessing, "each file of an attempt is either waiting or in DEST") {
  state.publication = {{.file = "", .fingerprint = "", .stage = WorkName::Stage::publishing},
                       {{1, {}}, {2, {}}}};
  CHECK(now().publishing == Publishing::broken);
  put(0);
  CHECK(now().publishing == Publishing::moving);
  put(1);
  put(2);
  CHECK(now().publishing == Publishing::blocked);
  state.publication->waiting.clear();
  CHECK(now().publishing == Publishing::moved);
  state.publication->folder.stage = WorkName::Stage::clearing;
  CHECK(now().publishing == Publishing::incomplete);
}

TEST_CASE("the names of work folders parse back, and no others do") {
  for (const char* name :
       {".unquant-0123456789abcdef", ".a.safetensors.unquant-0123456789abcdef.clearing",
        ".unquant-0123456789abcdef.77+inf.publishing"})
    CHECK(parse_work_name(name).value().text() == name);
  for (const char* name : {"unquant-0123456789abcdef", ".unquant-0123",
                           ".unquant-0123456789abcdef.bak", ".unquant-0123456789abcdefx.clearing"})
    CHECK_FALSE(parse_work_name(name));
}

}  // namespace
}  // namespace unquant
