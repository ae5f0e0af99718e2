#include "validate/release_files.h"

#include <algorithm>

#include "checkpoint/file_names.h"
#include "io/locator.h"

#include "validate/tokenizer.h"

namespace unquant {
namespace {

class FolderChecker {
 public:
  FolderChecker(const Model& model, Findings& findings)
      : model_(model), store_(*model.checkpoint.store), findings_(findings) {}

  void run() {
    SideFiles files = model_.checkpoint.side_files;
    files.check(findings_, max_text_file_bytes);
    for (const auto& [name, file] : files.all()) read_side_file(files, name);
    for (const ModelSet& set : model_.sets) {
      const WeightSet& weights = *set.weights;
      if (weights.stray || !weights.own_name.empty() ||
          (weights.folder.empty() && is_diffusion_pipeline()))
        continue;
      check_config(weights);
      check_index(weights);
      check_code(weights.config.model["auto_map"], weights.folder / "config.json");
    }
    check_pipeline(document("model_index.json"));
    check_modules(document("modules.json"));

    const auto main = std::ranges::find_if(model_.sets, [](const ModelSet& set) {
      return set.weights->folder.empty() && !set.weights->stray && !set.weights->accessory;
    });
    if (main == model_.sets.end()) return;
    check_tokenizer(*main, model_.checkpoint, document("tokenizer.json"),
                    document("tokenizer_config.json"), findings_);
    check_processor(main->weights->config, files);
  }

 private:
  Path full(const Path& name) const { return tidy(model_.checkpoint.root / name); }

  /// A file of the root. Null if it is absent or does not parse.
  const Json& document(const std::string& name) { return documents_[name]; }

  /// Its root may hold single-file copies of the whole pipeline, which need nothing beside them.
  bool is_diffusion_pipeline() const {
    return store_.is_file(full("model_index.json")) ||
           store_.is_file(full("modular_model_index.json"));
  }

  void read_side_file(const SideFiles& files, const Path& file) {
    const std::string name = file.filename().string();
    if (!name.ends_with("_config.json") && !is_pipeline_file(name) && name != "tokenizer.json")
      return;
    Json json = files.json(file);
    check_code(json["auto_map"], file);
    if (!file.has_parent_path()) documents_[name] = std::move(json);
  }

  void check_processor(const Config& config, const SideFiles& files) {
    if (!config.model["vision_config"].is_object() || files.has(SideGroup::processor)) return;
    findings_.add(Code::missing_processor, {full("preprocessor_config.json").string()},
                  "the config has a vision_config, but there is no preprocessor_config.json or "
                  "processor_config.json, so AutoProcessor and vLLM fail; save the processor into "
                  "this folder");
  }

  void check_config(const WeightSet& weights) {
    const std::string_view name = weights.stem == "consolidated"    ? "params.json"
                                  : weights.stem == "adapter_model" ? "adapter_config.json"
                                                                    : "config.json";
    const Path path = full(weights.folder / name);
    if (store_.is_file(path) || !reported_.insert(path).second) return;
    findings_.add(Code::missing_config, {path.string()},
                  "there is no {} beside the weights, so no loader can build the model; add it",
                  name);
  }

  void check_index(const WeightSet& weights) {
    if (!weights.index_path.empty() || weights.shards.empty()) return;
    const Path first = weights.shards.front().file->path();
    const auto name = parse_weights_name(first.filename().string());
    if (weights.shards.size() == 1 && name && name->count == 0 && is_standard_stem(name->stem))
      return;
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
    if (store_.is_file(full(code)) || store_.is_file(full(code.filename())) ||
        !reported_.insert(full(code)).second)
      return;
    findings_.add(Code::missing_code, {full(config).string()},
                  "auto_map names {}, which is not there; add it, or remove that entry",
                  quote(code.string()));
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
  std::map<std::string, Json> documents_;
  std::set<Path> reported_;  // Variants of one model share their config and code.
};

}  // namespace

void check_release_files(const Model& model, Findings& findings) {
  FolderChecker(model, findings).run();
}

}  // namespace unquant
