// The C interface that the Python module calls through ctypes, which is the same for every Python.
// A function that can fail returns a report in JSON, which the caller gives to
// `unquant_free_report`.
#include <pthread.h>

#include <cstring>

#include "base/threads.h"
#include "commands/open_model.h"
#include "definitions.h"
#include "outcome.h"
#include "suggestions.h"
#include "urls.h"

namespace unquant::cli {
namespace {

/// Each call holds this shared, and Python takes it alone before it forks. So the child never
/// inherits a lock that some other thread had taken.
pthread_rwlock_t calls = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

[[maybe_unused]] const int frees_children = pthread_atfork(
    nullptr, nullptr, [] { calls = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP; });

void call(Findings& findings, const std::stop_source* stop, const std::function<void()>& action) {
  // This fails on the thread that is about to fork, if its garbage collector closes a model.
  const bool is_locked = pthread_rwlock_rdlock(&calls) == 0;
  const InterruptScope scope(stop ? stop->get_token() : std::stop_token());
  attempt(findings, action);
  if (is_locked) pthread_rwlock_unlock(&calls);
}

/// `words` are the names of flags, each followed by its value, which is null for a switch.
Settings read_settings(const char* source, std::span<const char* const> words) {
  const std::vector<Flag> flags = reading_flags();
  Settings settings;
  settings.paths = {source};
  if (settings.paths.front().empty()) fail(Code::usage, {}, "the source is empty");
  for (size_t i = 0; i < words.size(); i += 2) {
    const auto flag = std::ranges::find(flags, words[i], &Flag::name);
    if (flag == flags.end()) {
      std::vector<std::string> names(flags.size());
      std::ranges::transform(flags, names.begin(), &Flag::name);
      fail(Code::usage, {}, "there is no option {}{}", quote(words[i]),
           suggestion(words[i], names));
    }
    if (flag->value.empty() != (words[i + 1] == nullptr))
      fail(Code::usage, {}, "{} takes {}", quote(flag->name),
           flag->value.empty() ? "True or False" : flag->value);
    flag->use(settings, flag->value.empty() ? "" : words[i + 1]);
  }
  admit_urls(settings, {});
  settings.options.source = settings.paths.front();
  settings.options.model.source.threads = settings.options.resources.usable_threads();
  // Whether transformers would load the whole is beside the point for one who looks at a part.
  settings.policy.purpose = Policy::Purpose::compare;
  return settings;
}

char* report_of(const Findings& findings, const OpenModel* model) {
  JsonWriter json;
  json.object([&] {
    write_findings(json, findings);
    if (!model) return;
    json.key("metadata").object([&] {
      for (const auto& [key, value] : model->metadata()) json.field(key, value);
    });
    json.key("tensors").objects(model->tensors(), [&](const OpenModel::Tensor& tensor) {
      json.field("name", tensor.name);
      json.field("dtype", dtype_name(tensor.dtype));
      json.field("shape", tensor.values->shape);
      json.field("is_slow", tensor.is_slow);
    });
  });
  return strdup(json.take().c_str());
}

}  // namespace
}  // namespace unquant::cli

using unquant::OpenModel;
using unquant::u64;

#pragma GCC visibility push(default)
extern "C" {

void unquant_pause_calls() { pthread_rwlock_wrlock(&unquant::cli::calls); }
void unquant_resume_calls() { pthread_rwlock_unlock(&unquant::cli::calls); }

std::stop_source* unquant_new_stop() { return new std::stop_source; }
void unquant_request_stop(std::stop_source* stop) { stop->request_stop(); }
void unquant_free_stop(std::stop_source* stop) { delete stop; }

/// Sets `model` if it succeeds. The report then lists the tensors too.
char* unquant_open(const std::stop_source* stop, const char* source, const char* const* words,
                   u64 count, OpenModel** model) {
  std::optional<unquant::Findings> findings(std::in_place);
  unquant::cli::Settings settings;
  unquant::cli::call(*findings, stop, [&] {
    settings = unquant::cli::read_settings(source, {words, count});
  });
  if (findings->failed()) return unquant::cli::report_of(*findings, nullptr);
  findings.emplace(settings.policy);
  unquant::cli::call(*findings, stop, [&] {
    auto opened = std::make_unique<OpenModel>(settings.options, *findings);
    if (!findings->failed()) *model = opened.release();
  });
  return unquant::cli::report_of(*findings, *model);
}

/// `axes` has three numbers for each axis, as `AxisRange` does, or is null for the whole. Returns
/// null if it succeeds.
char* unquant_read(const std::stop_source* stop, const OpenModel* model, u64 tensor,
                   const char* dtype, const unquant::AxisRange* axes, unquant::u8* out) {
  unquant::Findings findings;
  unquant::cli::call(findings, stop, [&] {
    const unquant::OutputTensor& values = *model->tensors().at(tensor).values;
    model->read(values, unquant::dtype_from_name(dtype).value(),
                {axes, axes ? values.shape.size() : 0}, out);
  });
  return findings.failed() ? unquant::cli::report_of(findings, nullptr) : nullptr;
}

void unquant_close(OpenModel* model) {
  unquant::Findings unheard;
  unquant::cli::call(unheard, nullptr, [&] { delete model; });
}

void unquant_free_report(char* report) { std::free(report); }

}  // extern "C"
#pragma GCC visibility pop
