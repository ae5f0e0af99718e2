#include "commands/validate/validate.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "adapter/soundness.h"
#include "base/threads.h"
#include "checkpoint/file_names.h"
#include "checkpoint/side_faults.h"
#include "formats/descriptors.h"
#include "storage/files.h"
#include "tensor/grids.h"

namespace unquant {
namespace {

/// Whether two tensors of one shape are equal, allowing for rounding if their types differ.
bool have_same_values(const StoredTensor& a, const StoredTensor& b) {
  const bool same_type = a.dtype == b.dtype;
  const auto is_near = [&](float x, float y) {
    return !(std::abs(x - y) > (same_type ? 0 : std::abs(y) * 0x1p-7F + 0x1p-24F));
  };
  u64 done = 0;
  std::vector<float> ours;
  std::vector<float> theirs;
  return all_pieces(a, [&](std::span<const u8> piece) {
    check_interrupt();
    const u64 count = piece.size() / dtype_width(a.dtype);
    const u64 width = dtype_width(b.dtype);
    const std::string other = b.file->read_text(b.offset + done * width, count * width);
    done += count;
    if (same_type && std::memcmp(piece.data(), other.data(), other.size()) == 0) return true;
    ours.resize(count);
    theirs.resize(count);
    widen(a.dtype, piece.data(), ours);
    widen(b.dtype, reinterpret_cast<const u8*>(other.data()), theirs);
    return std::ranges::equal(ours, theirs, is_near);
  });
}

void check_tied_values(const ModelSet& set, Findings& findings) {
  const Dimensions dimensions(set.weights->config.model);
  if (!set.embeddings.are_tied || dimensions.flag("is_encoder_decoder")) return;
  const OutputTensor& head = set.embeddings.heads.front();
  const OutputTensor& input = set.embeddings.inputs.front();
  const auto is_dense = [](const OutputTensor& tensor) {
    return !tensor.quantized() && is_dense_float(tensor.stored_dtype());
  };
  if (head.shape != input.shape || !is_dense(head) || !is_dense(input) ||
      have_same_values(head.first_codes(), input.first_codes()))
    return;
  findings.add(Code::tied_head, head.location(),
               "tie_word_embeddings is true, but {} differs from {}, and some loaders drop it; set "
               "that key to false",
               quote(head.name), quote(input.name));
}

/// Loaders look for a lone file of weights under a few exact names.
bool is_found_by_loaders(std::string_view file) {
  const auto name = parse_any_weights_name(file);
  if (!name || name->count > 0 || !is_standard_stem(name->stem)) return false;
  return file.ends_with(shard_extension) ||
         (file.ends_with(".bin") && !starts_with_any(file, {"model.", "pytorch_model_fsdp"}));
}

class FolderChecker {
 public:
  FolderChecker(const Model& model, Findings& findings)
      : model_(model), store_(*model.checkpoint.store), findings_(findings) {}

  void run() {
    SideFiles files = model_.checkpoint.side_files;
    files.check(findings_, max_text_file_bytes);
    for (const auto& [name, file] : files.all()) {
      read_side_file(files, name);
      if (is_read_by_loaders(name)) check_mark(file.origin);
    }
    check_adapters(files);
    for (const ModelSet& set : model_.sets) {
      const WeightSet& weights = *set.weights;
      if (weights.stray || !weights.own_name.empty() ||
          (weights.folder.empty() && is_diffusion_pipeline()))
        continue;
      check_config(weights);
      check_index(weights);
      check_mark(weights.index_path);
      check_code(weights.config.model["auto_map"], weights.folder / "config.json");
    }
    check_pipeline(documents_["model_index.json"]);
    check_modules(documents_["modules.json"]);

    const auto main = std::ranges::find_if(model_.sets, [](const ModelSet& set) {
      return set.weights->folder.empty() && is_main_set(*set.weights);
    });
    if (main == model_.sets.end()) return;
    check_tokenizer(*main, model_.checkpoint, findings_);
    check_processor(*main, files);
  }

 private:
  Path full(const Path& name) const { return tidy(model_.checkpoint.root / name); }

  /// A pipeline's root may hold single-file copies of the whole pipeline, which need no config.
  bool is_diffusion_pipeline() const {
    return store_.is_file(full("model_index.json")) ||
           store_.is_file(full("modular_model_index.json"));
  }

  void read_side_file(const SideFiles& files, const Path& file) {
    const std::string name = file.filename().string();
    if (!name.ends_with("_config.json") && !is_pipeline_file(name)) return;
    Json json = files.json(file);
    check_code(json["auto_map"], file);
    if (!file.has_parent_path()) documents_[name] = std::move(json);
  }

  void check_processor(const ModelSet& set, const SideFiles& files) {
    const Json& config = set.weights->config.model;
    const std::string_view input = set.schema ? set.schema->main_input : std::string_view();
    const bool sees = config["vision_config"].is_object() || input.starts_with("pixel_values");
    const bool hears =
        config["audio_config"].is_object() || is_one_of(input, {"input_features", "input_values"});
    if (!(sees || hears) || files.has(SideGroup::processor)) return;
    findings_.add(Code::missing_processor, {full("preprocessor_config.json").string()},
                  "the model takes {}, but there is no preprocessor_config.json or "
                  "processor_config.json, so AutoProcessor and vLLM fail; save the processor into "
                  "this folder",
                  sees ? "images" : "sound");
  }

  /// Python's JSON parser refuses the mark, and in a template or a vocabulary it becomes text.
  void check_mark(const Path& path) {
    const bool is_text = is_one_of(path.extension().native(), {".json", ".jinja", ".txt"});
    if (!is_text || !store_.is_file(path) || !reported_.insert(path).second) return;
    const auto file = store_.open(path, Store::Content::other);
    if (file->read_text(0, std::min<u64>(file->size(), byte_order_mark.size())) != byte_order_mark)
      return;
    findings_.add(Code::bad_side_file, {path.string()},
                  "it starts with a byte order mark, which transformers does not skip; save it as "
                  "plain UTF-8, as 'unquant convert' does");
  }

  /// transformers takes a folder that has this file for an adapter, whatever else it holds.
  void check_adapters(const SideFiles& files) {
    for (const ModelSet& set : model_.sets) {
      const Path name = set.weights->folder / adapter_config_name;
      if (set.weights->is_adapter() && files.json(name).is_object())
        check_adapter(set.tensors, files.json(name), full(name).string(), findings_);
    }
    if (!store_.is_file(full(adapter_config_name)) ||
        store_.is_file(full("adapter_model.safetensors")) ||
        store_.is_file(full("adapter_model.bin")))
      return;
    findings_.add(Code::bad_adapter, {full(adapter_config_name).string()},
                  "there is no adapter_model.safetensors beside it, so loaders look for an adapter "
                  "and fail; if the adapter has been merged, delete this file");
  }

  void check_config(const WeightSet& weights) {
    const std::string_view name = weights.stem == "consolidated" ? "params.json"
                                  : weights.is_adapter()         ? "adapter_config.json"
                                                                 : "config.json";
    const Path path = full(weights.folder / name);
    if (store_.is_file(path) || !reported_.insert(path).second) return;
    findings_.add(Code::missing_config, {path.string()},
                  "there is no {} beside the weights, so no loader can build the model; add it",
                  name);
  }

  void check_index(const WeightSet& weights) {
    if (weights.shards.empty()) return;
    const Path first = weights.shards.front().file->path();
    if (const std::string& dict = weights.shards.front().header.state_dict;
        !is_one_of(dict, {"", "."})) {
      findings_.add(Code::missing_index, {first.string()},
                    "its weights lie under {}, where loaders do not look; publish what 'unquant "
                    "convert' makes of it",
                    quote(dict));
      return;
    }
    if (!weights.index_path.empty()) return;
    if (weights.container->open) {
      findings_.add(Code::missing_index, {first.string()},
                    "loaders do not read {}; publish what 'unquant convert' makes of it",
                    weights.container->name);
      return;
    }
    if (weights.shards.size() == 1 && is_found_by_loaders(first.filename().string())) return;
    findings_.add(Code::missing_index, {first.string()},
                  "loaders look for an index or for one file of a standard name, such as "
                  "model.safetensors, and there is neither; {}",
                  weights.shards.size() == 1 ? "rename the file" : "restore the index");
  }

  /// Entries are MODULE.CLASS, or lists of those. With "--", the code is in another repository.
  void check_code(const Json& entry, const Path& config) {
    for (const auto& [key, value] : entry.members()) check_code(value, config);
    for (const Json& item : entry.items()) check_code(item, config);
    const std::string_view module = module_of(entry.string());
    if (module.empty() || contains(entry.string(), "--")) return;
    const Path code = config.parent_path() / (std::string(module) + "py");
    // The components of a pipeline find their code in its root too.
    if (store_.is_file(full(code))) return check_imports(code);
    if (store_.is_file(full(code.filename()))) return check_imports(code.filename());
    if (!reported_.insert(full(code)).second) return;
    findings_.add(Code::missing_code, {full(config).string()},
                  "auto_map names {}, which is not there; add it, or remove that entry",
                  quote(code.string()));
  }

  /// Loaders fetch all that the code imports from beside it before they run any of it.
  void check_imports(const Path& first) {
    for (std::vector<Path> waiting{first}; !waiting.empty();) {
      const Path code = std::move(waiting.back());
      waiting.pop_back();
      if (!reported_.insert(full(code)).second) continue;
      const std::string text = store_.read_text(full(code));
      for (const std::string_view module : relative_imports(text)) {
        const Path imported = code.parent_path() / fmt::format("{}.py", module);
        if (store_.is_file(full(imported))) {
          waiting.push_back(imported);
        } else if (reported_.insert(full(imported)).second) {
          findings_.add(Code::missing_code, {full(code).string()},
                        "it imports {}, which is not there; add it", quote(imported.string()));
        }
      }
    }
  }

  void check_pipeline(const Json& index) {
    for (const auto& [name, entry] : index.members()) {
      const auto items = entry.items();
      if (name.starts_with('_') || items.size() != 2 || items[0].string().empty() ||
          items[1].string().empty())
        continue;
      if (!store_.is_folder(full(name))) {
        report_component("model_index.json", name, "has no folder");
      } else if (store_.is_file(full(name) / "config.json") && !has_weights(name)) {
        report_component("model_index.json", name, "has a config but no weights");
      }
    }
  }

  bool has_weights(const Path& folder) const {
    const auto is_inside = [&](const ModelSet& set) {
      return lies_in(set.weights->folder / "", folder);
    };
    const auto is_weights = [](const std::string& name) {
      return parse_weights_name(name) || (is_foreign_weights(name) && name != "training_args.bin");
    };
    return std::ranges::any_of(store_.list(full(folder)), is_weights) ||
           std::ranges::any_of(model_.sets, is_inside);
  }

  void check_modules(const Json& modules) {
    for (const Json& module : modules.items()) {
      const std::string_view path = module["path"].string();
      // Normalize has no files, and Git keeps no empty folder.
      if (!module["type"].string().ends_with("Normalize") && !store_.find(full(path)))
        report_component("modules.json", path, "has no folder");
    }
  }

  void report_component(const Path& index, std::string_view name, std::string_view fault) {
    findings_.add(Code::missing_component, {full(index).string()},
                  "the component {} {}, so the pipeline does not load; restore it", quote(name),
                  fault);
  }

  const Model& model_;
  const Store& store_;
  Findings& findings_;
  std::map<std::string, Json> documents_;  // Of the root. One that is absent or broken is null.
  std::set<Path> reported_;                // Variants of one model share their config and code.
};

}  // namespace

void check_release_weights(const ModelSet& set, Findings& findings) {
  check_tied_values(set, findings);
  if (set.quantized || !set.refused.empty() || !set.had_split_experts) return;
  findings.add(
      Code::foreign_names, set.description->location(),
      "the experts are stored under names that a {} model does not load, so it gets random "
      "ones; 'unquant convert' writes the right names",
      quote(set.description->model_type));
}

void check_release_files(const Model& model, Findings& findings) {
  FolderChecker(model, findings).run();
}

}  // namespace unquant
