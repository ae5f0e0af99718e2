#include "model/like.h"

#include <algorithm>
#include <cstring>

#include "architecture/names.h"
#include "checkpoint/file_names.h"
#include "checkpoint/tokens.h"
#include "container/assembly.h"
#include "formats/descriptors.h"
#include "model/counterparts.h"
#include "schema/table.h"

namespace unquant {
namespace {

std::string_view type_in(const Json& config) {
  return config["model_type"].otherwise(config["_class_name"]).string();
}

Path config_name_of(const WeightSet& weights) {
  const std::string name = Path(weights.config.path).filename().string();
  return weights.folder / (is_config_file(name) ? name : "config.json");
}

/// Makes the config of a text model that was trained alone the `text_config` of the whole.
void take_text_config(SideFiles& files, const Path& name, const Json& trained) {
  const Json whole = files.json(name);
  for (const auto& [key, value] : trained.members()) {
    const bool is_of_run =
        key.starts_with('_') || is_among(key, vocabulary().model_keys) ||
        is_one_of(key, {"architectures", "auto_map", "dtype", "torch_dtype", "quantization_config",
                        "transformers_version", "use_cache"});
    if (!is_of_run && value != whole["text_config"][key])
      files.set_member(name, key, value.on_one_line(), "text_config");
  }
  const bool is_tied = ties_head(trained);
  if (ties_head(whole) != is_tied)
    files.set_member(name, "tie_word_embeddings", is_tied ? "true" : "false");
}

std::vector<const OutputTensor*> all_tensors_of(const ModelSet& set) {
  std::vector<const OutputTensor*> all;
  for (const auto* list : {&set.tensors, &set.left_out}) {
    for (const OutputTensor& tensor : *list) all.push_back(&tensor);
  }
  return all;
}

/// The one stored tensor that is all of `tensor`, or null.
const StoredTensor* stored_whole(const OutputTensor& tensor) {
  const bool is_whole = tensor.segments.size() == 1 && !tensor.quantized() &&
                        tensor.units() == tensor.main_recipe().units();
  return is_whole ? &tensor.first_codes() : nullptr;
}

using ViewKey = std::tuple<const Input*, u64, DType, Shape, bool>;

std::optional<ViewKey> view_key(const OutputTensor& tensor) {
  const StoredTensor* stored = stored_whole(tensor);
  if (!stored || stored->bytes == 0) return std::nullopt;
  return ViewKey{stored->file, stored->offset, stored->dtype, tensor.shape,
                 tensor.main_recipe().transposed};
}

/// Whether `shape` is `original` with axes of length 1 left out, or with neighbours made one.
bool has_lost_axes(const Shape& shape, const Shape& original) {
  const Shape steps = row_major_strides(original);
  return shape.size() < original.size() && element_count(shape) == element_count(original) &&
         std::ranges::all_of(row_major_strides(shape), [&](u64 step) {
           return step == element_count(original) || std::ranges::count(steps, step) > 0;
         });
}

class Follower {
 public:
  Follower(std::span<const OutputTensor> tensors, WeightSet& weights, const ModelSet& base,
           const Schema* schema, SideFiles& files, const Policy& policy)
      : weights_(weights),
        base_(base),
        schema_(schema),
        files_(files),
        policy_(policy),
        found_(find_counterparts(tensors, all_tensors_of(base), schema)) {}

  Following run(std::vector<OutputTensor>& tensors) {
    if (found_.matches.empty() && found_.faults.empty() && !tensors.empty()) {
      fail(Code::like_mismatch, {tensors.front().location().file},
           "none of its tensors, such as {}, has a counterpart in the base; give --like the model "
           "that it was trained from, or take a prefix off its names with --rename",
           quote(tensors.front().name));
    }
    for (Finding& fault : found_.faults)
      result_.findings.emplace_back(std::move(fault)).firm = true;
    std::ranges::stable_sort(found_.matches, {}, &Counterparts::Match::position);
    for (Counterparts::Match& match : found_.matches)
      add_match(std::move(match.tensor), *match.base);
    settle_ties();
    add_surplus();
    for (const OutputTensor* tensor : found_.only_in_base) {
      report(Code::not_in_dense, *tensor,
             "is only in the base; --allow not-in-dense copies it, and --exclude leaves it out");
      result_.from_base.push_back(tensor->name);
      output_.push_back(*tensor);
    }
    tensors = std::move(output_);
    return std::move(result_);
  }

 private:
  void report(Code code, const OutputTensor& tensor, std::string_view text) {
    result_.findings.push_back(
        make_finding(code, tensor.location(), "{} {}", quote(tensor.name), text));
  }

  void set_in_config(std::string_view key, std::string_view value, bool is_of_whole) {
    Config& config = weights_.config;
    if (!config.model.is_object()) return;
    const Path name = config_name_of(weights_);
    files_.set_text(name, with_model_setting(files_.json(name), key, value, is_of_whole));
    config.model =
        Json::parse(with_model_setting(config.model, key, value, is_of_whole), config.path);
  }

  void add_match(OutputTensor tensor, const OutputTensor& model) {
    if (weights_.container->is_self_contained && has_lost_axes(tensor.shape, model.shape))
      tensor.shape = model.shape;
    if (tensor.shape != model.shape) {
      report(Code::shape_differs, tensor,
             fmt::format("is {}, but {} in the base; if training resized it, pass --allow "
                         "shape-differs",
                         shape_text(tensor.shape), shape_text(model.shape)));
      const bool has_tokens =
          std::ranges::count(base_.embeddings.inputs, model.name, &OutputTensor::name) > 0;
      if (has_tokens && !tensor.shape.empty() &&
          weights_.config.model_setting("vocab_size").count() != tensor.shape[0])
        set_in_config("vocab_size", std::to_string(tensor.shape[0]), false);
    }
    output_.push_back(std::move(tensor));
  }

  /// The same number for all tensors that the output's config ties to each other.
  std::optional<size_t> tie_of(const std::string& name) const {
    if (schema_) {
      const LoadedName loaded(schema_, name);
      if (loaded.place && !loaded.is_converted) return schema_->tensors[loaded.place->tensor].tie;
    }
    const Config& config = weights_.config;
    const auto& inputs = base_.embeddings.inputs;
    if (inputs.size() != 1 ||
        !(is_head_name(name) || bare_name(name) == bare_name(inputs[0].name)) ||
        !config.model_setting("tie_word_embeddings")
             .boolean()
             .value_or(is_tied_by_default(type_in(config.model))))
      return std::nullopt;
    const WantedTensor* embedding = schema_ ? schema_->target_of(inputs[0].name) : nullptr;
    return embedding ? embedding->tie : SIZE_MAX;
  }

  bool are_equal(const OutputTensor& a, const OutputTensor& b) const {
    const StoredTensor* first = stored_whole(a);
    const StoredTensor* second = stored_whole(b);
    if (!first || !second || a.shape != b.shape || first->dtype != second->dtype ||
        a.main_recipe().transposed != b.main_recipe().transposed)
      return false;
    if (view_key(a) == view_key(b) || policy_.purpose == Policy::Purpose::describe) return true;
    u64 done = 0;
    return all_pieces(*first, [&](std::span<const u8> piece) {
      const std::string other = second->file->read_text(second->offset + done, piece.size());
      done += piece.size();
      return std::memcmp(piece.data(), other.data(), piece.size()) == 0;
    });
  }

  /// Of tied tensors, the output has those that the base has, and all with the trained values.
  void settle_ties() {
    std::map<size_t, OutputTensor> values;
    for (const OutputTensor& tensor : output_) {
      const auto tie = tie_of(tensor.name);
      if (!tie) continue;
      const auto [first, is_new] = values.try_emplace(*tie, tensor);
      if (is_new || are_equal(first->second, tensor)) continue;
      report(Code::tied_head, tensor,
             fmt::format("differs from {}, though the config ties them; --allow tied-head writes "
                         "both, and unties them",
                         quote(first->second.name)));
      set_in_config("tie_word_embeddings", "false", true);
    }

    std::set<size_t> wanted;
    for (const OutputTensor* tensor : found_.only_in_base) {
      if (const auto tie = tie_of(tensor->name)) wanted.insert(*tie);
    }
    bool are_parted = false;
    std::erase_if(found_.only_in_tuned, [&](const OutputTensor* tensor) {
      const auto tie = tie_of(tensor->name);
      if (!tie || !(values.contains(*tie) || wanted.contains(*tie))) return false;
      if (are_equal(values.try_emplace(*tie, *tensor).first->second, *tensor)) return true;
      are_parted = true;
      return false;
    });
    std::erase_if(found_.only_in_base, [&](const OutputTensor* model) {
      const auto tie = tie_of(model->name);
      if (!tie || !values.contains(*tie)) return false;
      OutputTensor copy = values.at(*tie);
      copy.name = model->name;
      add_match(std::move(copy), *model);
      return true;
    });
    if (are_parted) set_in_config("tie_word_embeddings", "false", true);
  }

  void add_surplus() {
    if (found_.only_in_tuned.empty()) return;
    std::set<ViewKey> views;
    for (const OutputTensor& tensor : output_) {
      if (auto key = view_key(tensor)) views.insert(std::move(*key));
    }
    for (const OutputTensor* tensor : found_.only_in_tuned) {
      const LoadedName loaded(schema_, tensor->name);
      // Another name for a written tensor adds nothing, unless the class needs it too.
      const bool is_needed = loaded.place && schema_->tensors[loaded.place->tensor].is_required;
      if (const auto key = view_key(*tensor); key && views.contains(*key) && !is_needed) continue;
      output_.emplace_back(*tensor).name = loaded.stored;
      std::string text = "is not in the base";
      if (schema_ && !loaded.place)
        text += fmt::format(", and a {} does not load it, so it may need another --config",
                            schema_->class_name);
      report(Code::not_in_reference, output_.back(),
             text + "; --allow not-in-reference keeps it, and --exclude leaves it out");
    }
  }

  WeightSet& weights_;
  const ModelSet& base_;
  const Schema* schema_;
  SideFiles& files_;
  const Policy& policy_;
  Counterparts found_;
  std::vector<OutputTensor> output_;
  Following result_;
};

}  // namespace

const ModelSet* base_set_for(const WeightSet& weights, const Checkpoint& source,
                             const Model& base) {
  std::vector<const ModelSet*> mains;
  for (const ModelSet& set : base.sets) {
    if (weights.stray || set.weights->stray) continue;
    if (set.weights->label() == weights.label()) return &set;
    if (is_main_set(*set.weights)) mains.push_back(&set);
  }
  const bool is_alone =
      is_main_set(weights) && std::ranges::count_if(source.sets, is_main_set) == 1;
  return is_alone && mains.size() == 1 ? mains.front() : nullptr;
}

bool has_type_of(const Config& own, const Config& base) {
  return type_in(own.model).empty() || type_in(own.model) == type_in(base.model);
}

void take_base_config(WeightSet& weights, const WeightSet& base, SideFiles& files) {
  const Location source{weights.shards.front().file->path()};
  if (weights.is_adapter() && base.stem != weights.stem)
    fail(Code::like_mismatch, source,
         "it is an adapter; to merge it, run: unquant convert BASE DEST --adapter ADAPTER");
  if (weights.extent != WeightSet::Extent::whole)
    fail(Code::like_mismatch, source,
         "it is one shard, and --like is for a whole model; give its folder or its index");
  weights.stem = base.stem;
  const Config own = weights.config;
  const std::string_view type = type_in(own.model);
  if (!base.config.model.is_object() || (!type.empty() && has_type_of(own, base.config))) {
    weights.config.is_borrowed = false;
    if (own.model.is_object() && (own.named_by_user || !files.has(config_name_of(weights))))
      files.add(config_name_of(weights), own.path);
    return;
  }
  if (!type.empty() && type != type_in(base.config.model["text_config"])) {
    fail(Code::like_mismatch, {own.path},
         "it is a {} model, but the base is a {}; give --like the model that it was trained from",
         quote(type), quote(type_in(base.config.model)));
  }
  weights.config = {.path = base.config.path, .files = own.files};
  const Path name = config_name_of(weights);
  files.add(name, base.config.path);
  if (!type.empty()) take_text_config(files, name, own.model);
  weights.config.model =
      Json::parse(edit_config(files.json(name), {std::nullopt, false, vocabulary().model_keys}),
                  base.config.path);
}

void take_base_files(SideFiles& files, const SideFiles& base) {
  const bool has_own_generation = files.has(SideGroup::generation);
  const bool has_own_end = files.has(SideGroup::tokenizer_settings);
  files.complete_from(base);
  // A tokenizer or a processor travels whole, so none is added to a folder that has one by now.
  std::set<Path> served{{}};
  for (const auto& [name, file] : files.all()) {
    if (side_group_of(name) != SideGroup::none) served.insert(side_folder_of(name));
  }
  for (const auto& [name, file] : base.all()) {
    const SideGroup group = side_group_of(name);
    const bool comes = group == SideGroup::none || group == SideGroup::generation ||
                       !served.contains(side_folder_of(name));
    const bool is_adapter = name.filename().string().starts_with("adapter_");
    if (comes && !is_adapter && !files.has(name)) files.add(name, file.origin);
  }
  // The base's generation settings would not stop at an end token that training has brought.
  if (has_own_generation || files.json("generation_config.json")["eos_token_id"].is_null()) return;
  if (const auto id =
          has_own_end ? token_id(files, special_token(files, "eos_token")) : std::nullopt)
    add_end_token(files, *id);
  const Json config = files.json("config.json");
  if (config["eos_token_id"] == base.json("config.json")["eos_token_id"]) return;
  for (const u64 id : token_ids_in(config["eos_token_id"])) add_end_token(files, id);
}

Following follow_layout(std::vector<OutputTensor>& tensors, WeightSet& weights,
                        const ModelSet& base, const Schema* schema, SideFiles& files,
                        const Policy& policy) {
  return Follower(tensors, weights, base, schema, files, policy).run(tensors);
}

std::vector<Finding> follow_names(std::vector<OutputTensor>& tensors, const ModelSet& base) {
  Counterparts found = find_counterparts(tensors, all_tensors_of(base), base.schema.get());
  std::ranges::stable_sort(found.matches, {}, &Counterparts::Match::position);
  std::vector<OutputTensor> renamed;
  std::set<ViewKey> views;
  for (Counterparts::Match& match : found.matches) {
    if (auto key = view_key(match.tensor)) views.insert(std::move(*key));
    renamed.push_back(std::move(match.tensor));
  }
  for (const OutputTensor* tensor : found.only_in_tuned) {
    if (const auto key = view_key(*tensor); !key || !views.contains(*key))
      renamed.push_back(*tensor);
  }
  tensors = std::move(renamed);
  return std::move(found.faults);
}

}  // namespace unquant
