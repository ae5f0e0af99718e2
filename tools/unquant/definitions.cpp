#include "definitions.h"

#include <fmt/ranges.h>

#include "storage/remote/url.h"
#include "values.h"

namespace unquant::cli {
namespace {

using Text = const std::string&;
constexpr bool repeatable = true;

Flag dtype_flag(std::string_view help) {
  return {"dtype", "auto|bf16|fp16|fp32", help,
          [](Settings& s, Text v) { s.options.types.dtype = read_dtype(v); }};
}

FlagGroup type_flags() {
  return {
      "Types",
      {
          dtype_flag(
              "Type of the dense floats; auto picks 16 bits for decoded ones and leaves the rest"),
          {"cast-all", "", "Cast every dense float too, F32 beside quantized weights included",
           [](Settings& s, Text) { s.options.types.cast_all = true; }},
          {"keep", "GLOB", "Leave these dense tensors in their type",
           [](Settings& s, Text v) { s.options.types.keep.push_back(v); }, repeatable},
      }};
}

FlagGroup output_flags() {
  return {
      "Output",
      {
          {"max-shard-size", "SIZE",
           "Most tensor bytes in a shard (default 5GB; a GGUF is split only if this is given)",
           [](Settings& s, Text v) { s.options.max_shard_bytes = read_size(v); }},
          {"overwrite", "", "Replace the files of DEST that are in the way, and no others",
           [](Settings& s, Text) { s.options.overwrite = true; }},
          {"strict", "", "Fail on any warning that is not allowed, and publish nothing",
           [](Settings& s, Text) { s.policy.strict = true; }},
          {"dry-run", "", "Print the plan and write nothing",
           [](Settings& s, Text) { s.options.dry_run = true; }},
          {"part", "I/N", "Write share I (from 0) of N; the job that finds all finished publishes",
           [](Settings& s, Text v) { s.options.share = read_share(v); }},
          {"no-sync", "", "Do not wait for the disk; such shards are not reused after a reboot",
           [](Settings& s, Text) { s.options.sync = false; }},
      }};
}

FlagGroup overflow_flags() {
  return {"Overflow",
          {{"on-overflow", "error|saturate|inf",
            "What to do with finite values that the type cannot hold",
            [](Settings& s, Text v) { s.options.on_overflow = read_on_overflow(v); }}}};
}

FlagGroup like_flags() {
  return {"Layout",
          {{"like", "BASE", "Take the names, experts, types and side files of this checkpoint",
            [](Settings& s, Text v) { s.options.model.source.like = v; }}}};
}

void set_strength(Settings& settings, Text value) {
  if (settings.options.adapters.empty())
    throw std::invalid_argument("it is for the --adapter before it, and there is none");
  settings.options.adapters.back().strength = read_strength(value);
}

FlagGroup adapter_flags() {
  return {"Adapters",
          {{"adapter", "PATH", "Merge a LoRA adapter: its folder, or its weights file",
            [](Settings& s, Text v) { s.options.adapters.push_back({v}); }, repeatable},
           {"strength", "X", "Multiply the update of the --adapter before it; X may be negative",
            set_strength, repeatable}}};
}

FlagGroup selection_flags() {
  return {"Selection",
          {
              {"include", "GLOB", "Only these dense tensors; * crosses dots",
               [](Settings& s, Text v) { s.options.model.include.push_back(v); }, repeatable},
              {"exclude", "GLOB", "Not these dense tensors",
               [](Settings& s, Text v) { s.options.model.exclude.push_back(v); }, repeatable},
          }};
}

FlagGroup naming_flags(std::string_view help) {
  return {"Names",
          {{"rename", "FROM=TO", help,
            [](Settings& s, Text v) { s.options.model.renames.push_back(read_rename_rule(v)); },
            repeatable}}};
}

void set_config(Settings& settings, Text value) {
  SourceOptions& source = settings.options.model.source;
  source.no_config = lowercase(value) == "none";
  source.config = source.no_config ? std::nullopt : std::optional<Path>(value);
}

FlagGroup recognition_flags() {
  static const std::string assumptions = fmt::format("{}", fmt::join(known_assumptions(), "|"));
  return {
      "Recognition",
      {
          {"config", "FILE", "The config that describes the weights, or none", set_config},
          {"state-dict", "PATH", "Which dict of a training checkpoint to read, such as model_ema",
           [](Settings& s, Text v) { s.options.model.source.state_dict = v; }},
          {"block-size", "RxC", "FP8 block size (default: the config's, else 128x128)",
           [](Settings& s, Text v) { s.options.model.formats.block_size = read_block_size(v); }},
          {"scale", "WEIGHT=SCALE", "Pair an FP8 weight with its scale; one * on both sides",
           [](Settings& s, Text v) { s.options.model.formats.pairs.push_back(read_scale_pair(v)); },
           repeatable},
          {"scales-from", "FILE", "Another shard to look for scales in",
           [](Settings& s, Text v) { s.options.model.source.scales_from.emplace_back(v); },
           repeatable},
          {"no-detect", "", "Use no naming convention, only --scale pairs",
           [](Settings& s, Text) { s.options.model.formats.detect = false; }},
          {"assume", assumptions, "Settle what the files cannot",
           [](Settings& s, Text v) { read_assumption(v, s.options.model.formats); }, repeatable},
          {"allow", "CODE", "Accept findings with this code",
           [](Settings& s, Text v) { s.policy.allowed.insert(read_code(v)); }, repeatable},
      }};
}

FlagGroup resource_flags() {
  return {"Resources (none changes the result)",
          {
              {"threads", "N", "Workers (default: the CPUs that this process may use)",
               [](Settings& s, Text v) { s.options.resources.threads = read_count(v); }},
              {"max-memory", "SIZE", "Bound on all buffers together (default 32MiB a thread)",
               [](Settings& s, Text v) { s.options.resources.max_memory = read_size(v); }},
              {"chunk-rows", "N", "Force the dense rows in a chunk, over that bound",
               [](Settings& s, Text v) { s.options.resources.chunk_rows = read_count(v); }},
              {"io", "auto|read|mmap|direct",
               "How to read (default: UNQUANT_IO, else auto: direct where that is faster)",
               [](Settings& s, Text v) { s.options.model.source.io = read_io_method(v); }},
              {"device", "auto|cpu|cuda", "Where to decode; cuda:N picks a GPU",
               [](Settings& s, Text v) { read_device(v, s.options.resources); }},
          }};
}

FlagGroup report_flags() {
  return {
      "Reporting",
      {
          {"json", "", "Print one JSON object, on failure too",
           [](Settings& s, Text) { s.json = true; }},
          {"quiet", "", "Print errors only", [](Settings& s, Text) { s.quiet = true; }, false, 'q'},
          {"verbose", "", "List every finding and file",
           [](Settings& s, Text) { s.verbose = true; }, false, 'v'},
      }};
}

std::vector<FlagGroup> with_common_flags(std::vector<FlagGroup> groups) {
  for (const auto common : {selection_flags, recognition_flags, resource_flags, report_flags})
    groups.push_back(common());
  return groups;
}

constexpr std::string_view source_help =
    "A file of weights, an index .json, a folder, hf://OWNER/NAME[@REV][/PATH], or a URL";

constexpr std::string_view destination_help = "A folder, or one file if it ends in .safetensors";

CommandDefinition convert_command() {
  return {
      Command::convert,
      "convert",
      "Write a checkpoint as dense FP16, BF16 or FP32",
      {{"SOURCE", source_help}, {"DEST", destination_help}},
      with_common_flags(
          {type_flags(), adapter_flags(), like_flags(), output_flags(), overflow_flags(),
           naming_flags("Rename dense tensors; each * of TO gives back one of FROM")}),
      {{"A folder that loads as it stands; after any stop, run it again to continue",
        "unquant convert DeepSeek-V3 DeepSeek-V3-bf16"},
       {"Straight from the Hub, with no copy of the source on disk",
        "unquant convert hf://openai/gpt-oss-20b gpt-oss-20b-bf16"},
       {"One file", "unquant convert flux1-dev-fp8.safetensors flux1-dev.safetensors --dtype fp16"},
       {"What a training run left, in the layout of its base",
        "unquant convert run/checkpoint-500 tuned --like hf://Qwen/Qwen3-8B"},
       {"A base and its LoRA adapter as one model",
        "unquant convert Qwen3-8B merged --adapter my-lora"},
       {"How much room it will take", "unquant convert gpt-oss-120b out --dry-run"},
       {"One of eight cluster jobs", "unquant convert DeepSeek-V3 out --part 3/8"}}};
}

CommandDefinition validate_command() {
  const FlagGroup checks{
      "Checks",
      {
          {"deep", "", "Also stream all the data, decoded",
           [](Settings& s, Text) { s.deep = true; }},
          {"release", "", "The gate before publishing: --deep, and all that would break a user",
           [](Settings& s, Text) { s.deep = s.release = true; }},
          {"against", "REFERENCE",
           "Compare names and shapes with a checkpoint that is known to be good",
           [](Settings& s, Text v) { s.reference = v; }},
          {"strict", "", "Fail on warnings too", [](Settings& s, Text) { s.policy.strict = true; }},
          dtype_flag("With --deep, warn of values that would overflow this type"),
      }};
  return {Command::validate,
          "validate",
          "Report all that will go wrong for those who download a checkpoint",
          {{"SOURCE", source_help, repeatable}},
          with_common_flags({checks, like_flags()}),
          {{"Headers, index and config only", "unquant validate my-model"},
           {"A release gate", "unquant validate my-model --release"}}};
}

CommandDefinition inspect_command() {
  const FlagGroup lists{
      "Lists",
      {
          {"tensors", "", "List each stored tensor with its file and offset",
           [](Settings& s, Text) { s.list_tensors = true; }},
          {"modules", "", "List each dense tensor with the stored ones that make it",
           [](Settings& s, Text) { s.list_modules = true; }},
      }};
  return {Command::inspect,
          "inspect",
          "Show what a checkpoint holds, and how big it will be",
          {{"SOURCE", source_help}},
          with_common_flags({lists, type_flags(), like_flags()}),
          {{"An overview, with repeated layers folded", "unquant inspect DeepSeek-V3"},
           {"The same of a repository on the Hub, without downloading it",
            "unquant inspect hf://deepseek-ai/DeepSeek-V3"},
           {"Where one layer's parts are",
            "unquant inspect DeepSeek-V3 --modules --include 'model.layers.0.*'"}}};
}

CommandDefinition diff_command() {
  const FlagGroup matching{
      "Matching",
      {
          {"exact", "", "A value does not match its own rounding to another type",
           [](Settings& s, Text) { s.tolerance.exact = true; }},
          {"atol", "X", "Also match if |a - b| <= atol + rtol * |b|",
           [](Settings& s, Text v) { s.tolerance.absolute = read_tolerance(v); }},
          {"rtol", "X", "See --atol",
           [](Settings& s, Text v) { s.tolerance.relative = read_tolerance(v); }},
      }};
  const FlagGroup views{
      "Views",
      {{"chart", "", "Show the errors by kind of tensor and by layer, not as a list",
        [](Settings& s, Text) { s.chart = true; }}}};
  return {Command::diff,
          "diff",
          "Compare the weights of two checkpoints, however they are stored",
          {{"A", source_help}, {"B", "The same; errors are relative to this one"}},
          with_common_flags({matching, views, like_flags(),
                             naming_flags("Rename the tensors of A first, as convert would")}),
          {{"Check that a conversion is still whole", "unquant diff DeepSeek-V3 DeepSeek-V3-bf16"},
           {"See where a quantization hurt most", "unquant diff my-model-gptq my-model --chart"}}};
}

std::string scheme_names(std::string_view separator) {
  std::vector<std::string> names;
  for (const NamedScheme& scheme : named_schemes()) names.emplace_back(scheme.name);
  return join(names, separator);
}

void set_scheme(Settings& settings, Text value) {
  const auto found = std::ranges::find(named_schemes(), lowercase(value), &NamedScheme::name);
  if (found == named_schemes().end())
    throw std::invalid_argument(
        fmt::format("{} is not one of {}", quote(value), scheme_names(", ")));
  settings.scheme = &*found;
}

CommandDefinition quantize_command() {
  static const std::string schemes = scheme_names("|");
  const FlagGroup layout{
      "Layout",
      {
          {"scheme", schemes, "The format to write, with no reference", set_scheme},
          {"keep", "GLOB", "With --scheme: leave these weights dense too",
           [](Settings& s, Text v) { s.kept_dense.push_back(v); }, repeatable},
          dtype_flag("With --scheme: the type of what stays dense, as in convert"),
          {"like", "REF", "Instead of --scheme: the quantized checkpoint whose layout DEST gets",
           [](Settings& s, Text v) { s.reference = v; }},
          {"scales", "auto|keep|fresh",
           "Which groups get a new scale: those that no longer fit, none, or all. With --scheme, "
           "fresh turns the search for scales off",
           [](Settings& s, Text v) { s.scales = read_scale_mode(v); }},
      }};
  return {
      Command::quantize,
      "quantize",
      "Write a checkpoint in a named scheme, or in the layout of a quantized one",
      {{"DENSE", source_help},
       {"DEST", "A folder, or one file if it ends in .safetensors or .gguf"}},
      with_common_flags({layout, adapter_flags(), output_flags(),
                         naming_flags("Rename the tensors of DENSE first, as convert would")}),
      {{"A fine-tune as FP8, for vLLM, SGLang or transformers",
        "unquant quantize tuned release --scheme fp8"},
       {"What would stay dense, and why", "unquant quantize tuned release --scheme int4 --dry-run"},
       {"Back to the original's format, after fine-tuning",
        "unquant quantize merged release --like gpt-oss-120b"},
       {"Merge an adapter on the way, with no dense copy and one rounding",
        "unquant quantize Qwen3-8B release --like Qwen3-8B-FP8 --adapter my-lora"},
       {"A fine-tune for llama.cpp or Ollama",
        "unquant quantize Qwen3-8B tuned.gguf --adapter my-lora --like Qwen3-8B-Q4_K_M.gguf"},
       {"With new scales throughout, for weights that have moved far",
        "unquant quantize tuned release --like hf://Qwen/Qwen3-8B-FP8 --scales fresh"}}};
}

}  // namespace

void Flag::use(Settings& settings, const std::string& given) const {
  try {
    apply(settings, given);
  } catch (const std::invalid_argument& problem) {
    fail(Code::usage, {}, "--{}: {}", name, remote::without_url_secrets(problem.what()));
  }
}

std::vector<Flag> reading_flags() {
  std::vector<Flag> flags;
  for (const FlagGroup& group : {type_flags(), adapter_flags(), like_flags(), naming_flags({}),
                                 selection_flags(), recognition_flags(), resource_flags()})
    flags.insert(flags.end(), group.flags.begin(), group.flags.end());
  std::erase_if(flags, [](const Flag& flag) {
    return is_one_of(flag.name, {"device", "chunk-rows"});
  });
  return flags;
}

std::span<const CommandDefinition> commands() {
  static const std::vector all{convert_command(), validate_command(), inspect_command(),
                               diff_command(), quantize_command()};
  return all;
}

}  // namespace unquant::cli
