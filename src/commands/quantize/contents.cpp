#include "commands/quantize/contents.h"

#include <unordered_map>
#include <unordered_set>

#include "checkpoint/file_names.h"
#include "formats/schemes.h"
#include "model/activation_scales.h"
#include "schema/table.h"

namespace unquant::encode {
namespace {

/// Scales of activations and of the KV cache, as opposed to markers and descriptors.
bool was_calibrated(const StoredTensor& tensor) {
  const std::string_view last = last_component(tensor.name);
  return contains_any(last, {"scale", "amax"}) &&
         !is_one_of(last, {"scaled_fp8", "scale_weight"}) &&
         !ends_with_any(last, {"weight_scale", "weight_scale_inv"});
}

/// "a." for "a.b.".
std::string_view parent_of(std::string_view module) {
  return module_of(module.substr(0, module.size() - 1));
}

/// "a.mlp." for "a.mlp.up_proj.weight", and for a stack of experts "a.mlp.up_proj" too.
std::string_view parent_module(const Encoding& weight) {
  const std::string_view codes = weight.recipe().codes().name;
  const std::string_view module = module_of(codes);
  return !module.empty() && last_component(codes).starts_with("weight") ? parent_of(module)
                                                                        : module;
}

class Matcher {
 public:
  Matcher(Contents& contents, SetContents& set, ScaleMode mode, bool sources_are_sound,
          Findings& findings)
      : contents_(contents),
        set_(set),
        mode_(mode),
        sources_are_sound_(sources_are_sound),
        findings_(findings) {}

  void run(bool untied) {
    if (set_.dense) {
      for (const OutputTensor& tensor : set_.dense->tensors)
        unpaired_.emplace(tensor.name, &tensor);
    }
    if (set_.reference) {
      for (const OutputTensor& tensor : set_.reference->tensors) add_pair(tensor);
      check_weights();
      add_extras();
    }
    if (set_.dense) add_surplus(untied);
  }

 private:
  template <class... Args>
  void note(Code code, const OutputTensor& tensor, fmt::format_string<Args...> message,
            Args&&... args) {
    // In a source that has errors, a tensor may only seem to be missing.
    if (sources_are_sound_)
      note_mismatch(findings_, code, tensor, message, std::forward<Args>(args)...);
  }

  void add_pair(const OutputTensor& model) {
    if (!has_schemes(model)) {
      unpaired_.erase(model.name);
      return;
    }
    const auto own = unpaired_.extract(model.name);
    const OutputTensor* found = own ? own.mapped() : tied_embedding_for(model);
    if (!found) {
      note(Code::not_in_dense, model,
           "{} is in the reference but not in DENSE; --allow not-in-dense copies the reference's, "
           "and --exclude leaves it out",
           quote(model.name));
      for (const Segment& segment : model.segments) add_copies(segment.recipe);
      if (model.quantized()) contents_.copied_weights.push_back(&model);
      return;
    }
    const OutputTensor& dense = *found;
    contents_.summary.input_bytes += dense.stored_bytes() + model.stored_bytes();

    const bool is_plain = !model.quantized() && model.segments.size() == 1 &&
                          !model.main_recipe().transposed &&
                          model.units() == model.main_recipe().units();
    if (holds_floats(dense) != holds_floats(model) || (!holds_floats(model) && !is_plain)) {
      findings_.add(Code::unsupported, dense.location(),
                    "{} is {} in DENSE, which cannot take the place of the reference's {}",
                    quote(model.name), dtype_name(dense.stored_dtype()),
                    model.first_codes().type_text());
    } else if (dense.shape != model.shape && !is_plain) {
      findings_.add(Code::shape_differs, dense.location(),
                    "{} is {} in DENSE but {} in the reference; only a tensor that the reference "
                    "stores dense and whole can change its shape",
                    quote(model.name), shape_text(dense.shape), shape_text(model.shape));
    } else if (dense.shape != model.shape || !holds_floats(model)) {
      add_replacement(model, dense);
    } else {
      for (const Segment& segment : model.segments) add_source(model, {&segment, &dense});
    }
  }

  /// Some releases store a head although it is tied, and a trainer then saves none.
  const OutputTensor* tied_embedding_for(const OutputTensor& model) const {
    const ModelSet* dense = set_.dense;
    if (!dense || !is_head_name(model.name) || dense->embeddings.inputs.size() != 1 ||
        !dense->embeddings.heads.empty() || !ties_head(dense->weights->config.model))
      return nullptr;
    const auto found =
        std::ranges::find(dense->tensors, dense->embeddings.inputs[0].name, &OutputTensor::name);
    return found == dense->tensors.end() ? nullptr : &*found;
  }

  /// Reports the first of a tensor's layouts that cannot be written, if there is one.
  bool has_schemes(const OutputTensor& model) {
    try {
      for (const Segment& segment : model.segments) {
        const Recipe& recipe = segment.recipe;
        if (recipe.quantized()) {
          schemes_[&recipe.codes()] = scheme_of(model.name, recipe, *set_.reference->description);
        } else {
          refuse_if_altered(model.name, recipe);
        }
      }
      return true;
    } catch (const Error& error) {
      findings_.add(error.finding());
      return false;
    }
  }

  /// Writes DENSE's tensor in place of REF's, without looking at REF's values.
  void add_replacement(const OutputTensor& model, const OutputTensor& dense) {
    // An adapter that brings new tokens has said that they are meant.
    if (dense.shape != model.shape && !dense.replaced) {
      note(Code::shape_differs, dense,
           "{} is {} in DENSE but {} in the reference; if that is meant, as with new tokens, pass "
           "--allow shape-differs",
           quote(model.name), shape_text(dense.shape), shape_text(model.shape));
    }
    const StoredTensor& stored = model.first_codes();
    DType type = holds_floats(model) ? stored.dtype : dense.stored_dtype();
    if (type == DType::F64 && !dense.can_be_copied_as(type)) type = DType::F32;
    OutputTensor& renamed = contents_.stored.emplace_back(dense);
    renamed.name = stored.name;
    // A cast finds NaN and infinity, so floats go through one even to their own type.
    const bool verbatim = !holds_floats(model) || type == DType::F64;
    add_view({&renamed, {type}, verbatim}, contents_.summary.dense);
  }

  void add_source(const OutputTensor& model, const Encoding::Source& source) {
    const Recipe& recipe = source.segment->recipe;
    if (recipe.units() == 0) return add_copies(recipe);
    const DType dtype = reading_type(*source.dense, recipe.codes().dtype);
    const auto [known, is_new] = weight_of_.try_emplace(&recipe.codes(), contents_.weights.size());
    if (!is_new) {
      Encoding& weight = contents_.weights[known->second];
      weight.name = recipe.codes().name;
      weight.sources.push_back(source);
      if (weight.dtype != dtype) weight.dtype = DType::F32;
      return;
    }

    Encoding& weight = contents_.weights.emplace_back(Encoding{
        model.segments.size() == 1 ? model.name : recipe.codes().name, {source}, dtype, mode_});
    if (recipe.quantized()) weight.scheme = schemes_.at(&recipe.codes());
    contents_.weight_sets.push_back(set_.reference->weights);
    if (weight.global_scale() && mode_ != ScaleMode::keep)
      contents_.siblings[set_.reference->weights->qualified(parent_module(weight))].push_back(
          &weight);
    ContentsSummary& summary = contents_.summary;
    const size_t first =
        add_parts(recipe, recipe.quantized() ? summary.encoded[recipe.format] : summary.dense);
    for (View& view : std::span(set_.views).subspan(first)) {
      if (gets_new_bytes(weight, view.tensor->first_codes())) view.encoding = &weight;
    }
  }

  void add_copies(const Recipe& recipe) {
    if (!names_.contains(recipe.codes().name)) add_parts(recipe, contents_.summary.copied);
  }

  /// Adds a weight's stored tensors as one bundle. Returns the position of the first.
  size_t add_parts(const Recipe& recipe, TensorCount& tally) {
    const size_t first = set_.views.size();
    TensorCount parts;
    for (const StoredTensor* part : recipe.parts) {
      if (names_.contains(part->name)) {
        shared_.insert(part);
      } else {
        add_stored(*part, parts);
      }
    }
    if (first < set_.bundles.size()) set_.bundles[first] = parts.bytes;
    count_tensor(tally, parts.bytes);
    return first;
  }

  void add_stored(const StoredTensor& tensor, TensorCount& tally) {
    add_view({&contents_.stored.emplace_back(tensor), {tensor.dtype}, true}, tally);
  }

  void add_view(const View& view, TensorCount& tally) {
    names_.insert(view.tensor->name);
    set_.views.push_back(view);
    set_.bundles.push_back(view.bytes());
    count_tensor(tally, view.bytes());
  }

  /// Refuses what shows only once all tensors have been seen.
  void check_weights() {
    for (size_t i = first_weight_; i < contents_.weights.size(); ++i) {
      const Encoding& weight = contents_.weights[i];
      const Recipe& recipe = weight.recipe();
      const Location location{recipe.codes().file->path(), weight.name};
      u64 units = 0;
      for (const Encoding::Source& source : weight.sources) units += source.segment->count;
      if (units != recipe.units()) {
        findings_.add(Code::unsupported, location,
                      "only a part of {} has values in DENSE, or is selected, and it can only be "
                      "written whole",
                      quote(recipe.codes().name));
      }
      for (const Parameter& parameter : recipe.parameters) {
        if (!shared_.contains(parameter.tensor) || mode_ == ScaleMode::keep ||
            (parameter.role != Role::scale && mode_ != ScaleMode::fresh))
          continue;
        findings_.add(
            Code::unsupported, location,
            "{} shares {} with other weights, so it cannot get a new one; pass --scales keep",
            quote(weight.name), quote(parameter.tensor->name));
      }
    }
  }

  /// What converting REF drops, less what belongs to a module of which the selection leaves no
  /// tensor. Such a module may have all its weights further down, as attention does.
  std::vector<const StoredTensor*> selected_extras() const {
    const ModelSet& reference = *set_.reference;
    std::vector<const StoredTensor*> extras = reference.dropped;
    if (reference.unselected == 0) return extras;

    const std::unordered_set<const StoredTensor*> dropped(extras.begin(), extras.end());
    std::unordered_map<std::string_view, bool> is_written{{"", true}};  // By module.
    for (const StoredTensor* tensor : reference.weights->tensors) {
      if (dropped.contains(tensor)) continue;
      for (auto module = module_of(tensor->name); !module.empty(); module = parent_of(module))
        is_written[module] |= names_.contains(tensor->name);
    }
    std::erase_if(extras, [&](const StoredTensor* extra) {
      std::string_view module = module_of(extra->name);
      while (!is_written.contains(module)) module = parent_of(module);
      return !is_written.at(module);
    });
    return extras;
  }

  /// Copies from REF the tensors that a conversion of it would drop, such as scales of activations.
  void add_extras() {
    std::vector<const StoredTensor*> calibrated;
    for (const StoredTensor* tensor : selected_extras()) {
      if (names_.contains(tensor->name)) continue;
      add_stored(*tensor, contents_.summary.copied);
      if (was_calibrated(*tensor)) calibrated.push_back(tensor);
    }
    if (calibrated.empty()) return;
    contents_.calibrated = calibrated.front();
    check_activation_scales(*set_.reference->weights, calibrated, findings_);
    findings_.add(mild_if(
        true, make_finding(
                  Code::copied_scales, calibrated.front()->location(),
                  "copying {} of activations or the KV cache, such as {}; they were calibrated for "
                  "the old weights, so calibrate again if the model has changed much",
                  count_of(calibrated.size(), "scale"), quote(calibrated.front()->name))));
  }

  void add_surplus(bool untied) {
    const TypeOptions automatic;
    const DType decoded = OutputTypes(automatic).decoded_type(*set_.dense);
    for (const OutputTensor& tensor : set_.dense->tensors) {
      if (!unpaired_.contains(tensor.name) || !sources_are_sound_) continue;
      if (names_.contains(tensor.name)) {
        findings_.add(Code::name_clash, tensor.location(),
                      "{} is a tensor of its own in DENSE, but a scale or a marker in the "
                      "reference; leave it out with --exclude {}",
                      quote(tensor.name), shell_word(tensor.name));
        continue;
      }
      // An accessory that REF comes without is no part of the model that is quantized.
      if (set_.reference || !set_.dense->weights->accessory) {
        note(Code::not_in_reference, tensor, "{} is {}", quote(tensor.name),
             untied ? "not in the reference, whose head is tied, but the adapter has untied it; "
                      "--allow not-in-reference writes it dense, which loads only if the "
                      "reference's config exempts it from quantization"
                    : "in DENSE but not in the reference; --allow not-in-reference writes it "
                      "dense, and --exclude leaves it out");
      }
      const DType type = tensor.quantized() ? decoded : tensor.stored_dtype();
      add_view(view_as(tensor, type), contents_.summary.dense);
      contents_.summary.input_bytes += tensor.stored_bytes();
    }
  }

  Contents& contents_;
  SetContents& set_;
  ScaleMode mode_;
  bool sources_are_sound_;
  Findings& findings_;
  size_t first_weight_ = contents_.weights.size();
  std::unordered_map<std::string_view, const OutputTensor*> unpaired_;  // Of DENSE.
  std::unordered_map<const StoredTensor*, Scheme> schemes_;             // By their codes.
  std::unordered_map<const StoredTensor*, size_t> weight_of_;           // Likewise.
  std::unordered_set<std::string_view> names_;                          // Of the output.
  std::unordered_set<const StoredTensor*> shared_;
};

}  // namespace

const ModelSet& main_set_of(const Model& model) {
  const auto is_main = [](const ModelSet& set) { return is_main_set(*set.weights); };
  if (std::ranges::count_if(model.sets, is_main) != 1) {
    fail(Code::unsupported, {model.checkpoint.root.string()},
         "it holds several models or variants, and this output is for one; give that one's folder "
         "or index as the source");
  }
  return *std::ranges::find_if(model.sets, is_main);
}

DType reading_type(const OutputTensor& tensor, DType stored) {
  const DType own = tensor.stored_dtype();
  return tensor.quantized() || tensor.adapted() || (own == DType::F64 && stored != DType::F64)
             ? DType::F32
             : own;
}

bool gets_new_bytes(const Encoding& weight, const StoredTensor& part) {
  const auto is = [&](const Parameter* parameter) {
    return parameter && parameter->tensor == &part;
  };
  return &part == &weight.recipe().codes() ||
         (weight.mode != ScaleMode::keep && (is(weight.scales()) || is(weight.global_scale())));
}

Stem SetContents::stem() const {
  const WeightSet& first = *(dense ? dense : reference)->weights;
  const WeightSet& model = *(reference ? reference : dense)->weights;
  return {first.folder, is_standard_stem(model.stem) ? model.stem : first.stem, model.variant,
          model.own_name};
}

Metadata SetContents::metadata() const {
  if (!reference) return dense_metadata(*dense->weights);
  Metadata metadata = reference->weights->metadata();
  metadata["format"] = "pt";
  return metadata;
}

std::vector<SetContents> pair_sets(const Model& dense, const Model& reference) {
  const auto is_model = [](const ModelSet& set) { return !set.weights->accessory; };
  const bool lone = std::ranges::count_if(dense.sets, is_model) == 1 &&
                    std::ranges::count_if(reference.sets, is_model) == 1;
  std::vector<SetContents> sets;
  sets.reserve(reference.sets.size());
  for (const ModelSet& set : reference.sets) sets.push_back({.reference = &set});
  for (const ModelSet& set : dense.sets) {
    const auto twin = std::ranges::find_if(sets, [&](const SetContents& each) {
      return !each.dense && ((lone && is_model(set) && is_model(*each.reference)) ||
                             each.reference->weights->label() == set.weights->label());
    });
    (twin == sets.end() ? sets.emplace_back() : *twin).dense = &set;
  }
  std::erase_if(sets, [](const SetContents& set) {
    return (!set.dense || is_left_out(*set.dense)) &&
           (!set.reference || is_left_out(*set.reference));
  });
  return sets;
}

Contents match_tensors(const Model& dense, const Model& reference, ScaleMode mode, bool untied,
                       Findings& findings) {
  Contents contents;
  contents.sets = pair_sets(dense, reference);
  const bool sound = !findings.failed();
  for (SetContents& set : contents.sets) Matcher(contents, set, mode, sound, findings).run(untied);
  for (const auto& [parent, siblings] : contents.siblings) {
    for (Encoding* weight : siblings) weight->siblings = siblings;
  }
  return contents;
}

}  // namespace unquant::encode
