// Whatever a tokenizer's files hold, what is made of them is still JSON.
#include "checkpoint/side_files.h"

#include "base/text.h"
#include "checkpoint/piece_model.h"
#include "checkpoint/side_faults.h"
#include "checkpoint/tokens.h"
#include "require.h"
#include "support/memory_store.h"

namespace unquant {
namespace {

/// Each line is one file. An empty line leaves its file out.
void check_side_files(std::string_view input) {
  constexpr std::array names{
      "base/config.json",         "base/generation_config.json",   "base/tokenizer_config.json",
      "base/chat_template.jinja", "base/processor_config.json",    "later/tokenizer_config.json",
      "later/tokenizer.json",     "later/special_tokens_map.json", "later/preprocessor_config.json",
      "later/vocab.json",         "later/added_tokens.json"};
  std::map<Path, std::string> texts;
  size_t position = 0;
  for (const std::string_view line : split(input, '\n')) {
    if (position < names.size() && !line.empty()) texts[Path("/") / names[position]] = line;
    ++position;
  }
  texts["/later/merges.txt"] = input;
  const test::MemoryStore store(texts);
  SideFiles files(&store);
  SideFiles later(&store);
  for (const auto& [path, text] : texts)
    (path.parent_path() == "/base" ? files : later).add(path.filename(), path);

  files.overlay(later);
  for (const auto& [name, file] : later.all())
    require(files.text(name) == later.text(name), "the later input wins");
  token_count(files);
  find_merge_fault(files);
  adds_special_token(files, "bos");
  if (const auto id = token_id(files, special_token(files, "eos_token"))) add_end_token(files, *id);
  for (const auto& [name, file] : files.all()) {
    require(!name.is_absolute() && side_folder_of(name).empty(),
            "no file leaves the model's folder");
    if (file.text && name.extension() == ".json")
      require(files.json(name).is_object(), "edited settings still parse");
  }
  Findings findings;
  files.check(findings, 64);
}

void check_scanners(std::string_view input) {
  is_error_page(input);
  parse_piece_model(input);
  for (const std::string_view module : relative_imports(input))
    require(!module.empty() && !contains(module, "/"), "an import stays in its folder");
  if (!find_template_fault(input)) {
    require(find_template_fault(std::string(input) + " {% endif %}").has_value(),
            "a sound template leaves no block open");
  }
}

}  // namespace
}  // namespace unquant

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  unquant::check_side_files({data, size});
  unquant::check_scanners({data, size});
  return 0;
}
