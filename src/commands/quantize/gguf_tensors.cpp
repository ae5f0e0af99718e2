#include "commands/quantize/gguf_tensors.h"

#include <unordered_map>
#include <unordered_set>

#include "architecture/names.h"
#include "formats/gguf/fine_tune.h"
#include "formats/gguf/original.h"
#include "kernels/blocks/blocks.h"
#include "kernels/blocks/encoders.h"
#include "schema/table.h"

namespace unquant::encode {
namespace {

constexpr std::string_view embedding_name = "model.embed_tokens.weight";
constexpr std::string_view head_name = "lm_head.weight";

/// The type that --allow unsupported writes in place of one that has no encoder; or null.
const BlockType* stand_in_for(const BlockType& type) {
  const bool is_small = starts_with_any(type.name, {"IQ1", "IQ2", "TQ"});
  if (!is_small && !type.name.starts_with("IQ3")) return nullptr;
  return find_block_type(static_cast<u32>(is_small ? BlockKind::Q3_K : BlockKind::Q4_K));
}

/// llama.cpp's tools drop axes of length 1.
Shape without_ones(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

Encoding::Edit edit_of(const Recipe& recipe) {
  const Parameter* bias = recipe.find(Role::bias);
  if (!bias) return Encoding::Edit::none;
  return bias->transform == Transform::none ? Encoding::Edit::plus_one
                                            : Encoding::Edit::negated_exponential;
}

class GgufMatcher {
 public:
  GgufMatcher(const Model& dense, const ModelSet& reference, const QuantizeOptions& options,
              SelfContained& contents, Findings& findings)
      : dense_(main_set_of(dense)),
        files_(dense.checkpoint.side_files),
        reference_(reference),
        weights_(*reference.weights),
        options_(options),
        contents_(contents),
        findings_(findings) {
    const TypeOptions automatic;
    types_ = OutputTypes(automatic).of(dense_);
    for (const OutputTensor& tensor : dense_.tensors) by_name_.emplace(tensor.name, &tensor);
    for (const OutputTensor& tensor : dense_.tensors)
      by_name_.emplace(bare_name(tensor.name), &tensor);
  }

  GgufTensors run() {
    if (!restore_reference()) return {};
    for (const OutputTensor& model : contents_.restored) pair(model);
    if (layout_) {
      rope_ = gguf::rope_factors(weights_, findings_);
      if (const OutputTensor* embedding = find(embedding_name);
          embedding && !embedding->shape.empty())
        gguf::check_same_vocabulary(weights_, files_, embedding->shape.front(), findings_);
    }
    if (findings_.failed()) return {};

    for (const OutputTensor& raw : reference_.tensors) raw_[&raw.first_codes()] = &raw;
    for (const Shard& shard : weights_.shards) {
      for (const StoredTensor& stored : shard.header.tensors) add(stored);
    }
    if (layout_) add_untied_head();
    leave_out_the_rest();
    if (!findings_.failed()) check_copies();
    return {std::move(views_), layout_ != nullptr};
  }

 private:
  /// A tensor of the restored reference, and the source's that takes its place.
  struct Pair {
    const OutputTensor* model;
    const OutputTensor* dense;
  };

  const OutputTensor* find(std::string_view name) const {
    auto found = by_name_.find(std::string(name));
    if (found == by_name_.end()) found = by_name_.find(bare_name(name));
    return found == by_name_.end() ? nullptr : found->second;
  }

  /// The type that `convert` would give it, so that merging here or there makes no difference.
  DType type_of(const OutputTensor& dense) const {
    const DType type = types_[static_cast<size_t>(&dense - dense_.tensors.data())];
    return type == DType::BF16 || type == DType::F16 ? type : DType::F32;
  }

  bool restore_reference() {
    Recognition found;
    found.tensors = reference_.tensors;
    // Diffusion models keep their own names, and so does what `--allow foreign-names` converted.
    const auto foreign =
        std::ranges::find_if(weights_.tensors, weights_.container->has_foreign_name);
    if (foreign != weights_.tensors.end() && !by_name_.contains((*foreign)->name)) {
      layout_ = gguf::find_layout(weights_);
      gguf::restore_tensors(found, weights_, findings_.policy(),
                            std::bind_front(&GgufMatcher::find, this));
    }
    for (Finding& finding : found.findings) {
      finding.firm |= finding.code == Code::foreign_names;
      findings_.add(std::move(finding));
    }
    contents_.restored.assign(found.tensors.begin(), found.tensors.end());
    return !findings_.failed();
  }

  /// Reports a mismatch that --allow cannot accept.
  void refuse(const OutputTensor& dense, std::string message) {
    findings_.add({.code = Code::like_mismatch,
                   .location = dense.location(),
                   .message = std::move(message),
                   .firm = true});
  }

  bool fits(const OutputTensor& model, const OutputTensor& dense) const {
    if (holds_floats(model) != holds_floats(dense)) return false;
    if (!holds_floats(model) && !dense.can_be_copied_as(model.stored_dtype())) return false;
    if (without_ones(model.shape) == without_ones(dense.shape)) return true;
    return layout_ && layout_->trims_vocabulary &&
           is_one_of(model.name, {embedding_name, head_name}) && model.shape.size() == 2 &&
           dense.shape.size() == 2 && model.shape[0] < dense.shape[0] &&
           model.shape[1] == dense.shape[1];
  }

  void pair(const OutputTensor& model) {
    const OutputTensor* dense = find(model.name);
    // Unless a config ties it, a head that is not there may as well have been lost.
    if (!dense && layout_ && model.name == head_name && ties_head(weights_.config.model))
      dense = find(embedding_name);
    if (!dense) {
      note_mismatch(
          findings_, Code::not_in_dense, model,
          "{} is in the reference but not in DENSE; --allow not-in-dense copies the reference's",
          quote(model.name));
    } else if (!fits(model, *dense)) {
      refuse(*dense, fmt::format("{} is {} {}, but {} {} in the reference; give --like a GGUF "
                                 "of a model with the same sizes and vocabulary",
                                 quote(dense->name), dtype_name(dense->stored_dtype()),
                                 shape_text(dense->shape), model.first_codes().type_name(),
                                 shape_text(model.shape)));
    } else {
      used_.insert(dense);
      contents_.summary.input_bytes += dense->stored_bytes();
      // A factor that the reference has multiplied into its weights is in no stored tensor.
      if (!weights_.find(model.first_codes().name)) unencodable_.push_back({&model, dense});
    }
    for (const Segment& segment : model.segments) {
      std::vector<Pair>& pairs = pairs_[&segment.recipe.codes()];
      if (pairs.empty() || pairs.back().model != &model) pairs.push_back({&model, dense});
    }
  }

  void add(const StoredTensor& stored) {
    if (const auto factors = rope_.find(stored.name); factors != rope_.end())
      return add_rope(stored, factors->second);
    const std::vector<Pair>& pairs = pairs_[&stored];
    const auto paired = std::ranges::count_if(pairs, &Pair::dense);
    if (paired == 0 || stored.bytes == 0) return add_copy(stored);
    if (paired < std::ssize(pairs)) {
      findings_.add(Code::unsupported, stored.location(),
                    "only a part of {} has values in DENSE, and it can only be written whole",
                    quote(stored.name));
      return;
    }
    if (!holds_floats(*pairs.front().model))
      return add_view(view_as(*pairs.front().dense, stored.dtype), stored, contents_.summary.dense);

    const Encoding::Edit edit = edit_of(pairs.front().model->main_recipe());
    const BlockType* type = stored.blocks;
    if (type && (!has_encoder(type->kind) || edit != Encoding::Edit::none)) {
      type = edit == Encoding::Edit::none ? choose_stand_in(stored) : nullptr;
      if (!type) {
        unencodable_.insert(unencodable_.end(), pairs.begin(), pairs.end());
        return add_copy(stored);
      }
    }
    Encoding weight{.name = stored.name,
                    .sources = {},
                    .dtype = type_of(*pairs.front().dense),
                    .mode = options_.scales,
                    .edit = edit};
    for (const auto& [model, dense] : pairs) {
      if (type_of(*dense) != weight.dtype) weight.dtype = DType::F32;
      for (const Segment& segment : model->segments) {
        if (&segment.recipe.codes() == &stored) weight.sources.push_back({&segment, dense});
      }
    }
    weight.has_reference = options_.scales != ScaleMode::fresh && type == stored.blocks;
    // Transposing may have cut a plain tensor into rows. Every other rule only picks from them.
    const Recipe& first = weight.recipe();
    add_weight(std::move(weight), first.transposed ? first : raw_.at(&stored)->main_recipe(),
               stored, type);
  }

  const BlockType* choose_stand_in(const StoredTensor& stored) {
    const BlockType* type = stand_in_for(*stored.blocks);
    if (!type || !findings_.policy().allowed.contains(Code::unsupported)) return nullptr;
    if (replaced_types_.insert(stored.blocks).second) {
      findings_.add(make_finding(Code::unsupported, stored.location(),
                                 "tensors in {}, such as {}, are written as {}, which is larger",
                                 stored.blocks->name, quote(stored.name), type->name),
                    Severity::warning);
    }
    return type;
  }

  /// `recipe` reads `like`, and `type` is what the output has in place of that one's blocks.
  void add_weight(Encoding weight, Recipe recipe, const StoredTensor& like, const BlockType* type) {
    const StoredTensor* stored = &like;
    if (!weight.has_reference) {
      StoredTensor& blank = contents_.new_tensors.emplace_back(blank_tensor(like));
      blank.name = weight.name;
      if (type) {
        blank.blocks = type;
        blank.shape.back() = recipe.pitch = like.value_shape().back() / type->values * type->bytes;
        blank.bytes = blank.elements();
        recipe.matrix_pitch = recipe.rows * recipe.pitch;
        recipe.coding = coding_of(*type);
        recipe.format = type->name;
      }
      stored = &blank;
    } else {
      contents_.summary.input_bytes += like.bytes;
    }
    recipe.parts = {stored};
    recipe.parameters.clear();
    weight.own_recipe = &contents_.recipes.emplace_back(std::move(recipe));
    const Encoding& kept = contents_.weights.emplace_back(std::move(weight));
    contents_.weight_sets.push_back(&weights_);
    add_view({&contents_.stored.emplace_back(*stored), {stored->dtype}, true, &kept}, *stored,
             type ? contents_.summary.encoded[std::string(type->name)] : contents_.summary.dense);
  }

  void add_copy(const StoredTensor& stored, TensorCount* tally = nullptr) {
    add_view({&contents_.stored.emplace_back(stored), {stored.dtype}, true}, stored,
             tally ? *tally : contents_.summary.copied);
  }

  void add_view(const View& view, const StoredTensor& entry, TensorCount& tally) {
    views_.push_back({&entry, view});
    count_tensor(tally, entry.bytes);
  }

  /// Copies the reference's rope factors if they are near ours: its converter computes them in F32.
  void add_rope(const StoredTensor& stored, const std::vector<float>& factors) {
    std::string bytes;
    for (const float factor : factors) bytes += bytes_of_number(factor);
    bool agree = options_.scales != ScaleMode::fresh;
    const std::string old = agree ? stored.file->read_text(stored.offset, stored.bytes) : "";
    for (size_t i = 0; agree && i < factors.size(); ++i)
      agree = std::abs(load_unaligned<float>(&old[i * sizeof(float)]) - factors[i]) <=
              1e-5F * factors[i];
    if (agree || factors.empty()) return add_copy(stored);
    add_copy(
        contents_.constants.emplace_back(stored.name, DType::F32, stored.shape, bytes).tensor(),
        &contents_.summary.dense);
  }

  /// A tied reference has no head, but training may have given the source one of its own.
  void add_untied_head() {
    const OutputTensor* head = find(head_name);
    const OutputTensor* embedding = find(embedding_name);
    const StoredTensor* like = weights_.find(gguf::gguf_embedding);
    if (!head || !embedding || !like || !used_.insert(head).second) return;
    if (head->shape == embedding->shape && holds_floats(*head) &&
        !find_unequal({view_as(*head, DType::F32)}, {view_as(*embedding, DType::F32)},
                      options_.resources, findings_))
      return;
    const BlockType* type = like->blocks;
    // llama-quantize gives a head this type, whatever the embedding has.
    if (type && !has_encoder(type->kind))
      type = find_block_type(
          static_cast<u32>(type->values == 256 ? BlockKind::Q6_K : BlockKind::Q8_0));
    if (layout_->is_always_tied || head->shape != embedding->shape || !holds_floats(*head)) {
      return refuse(*head,
                    fmt::format("{} differs from the embedding, and llama.cpp cannot load it "
                                "as the head of this {} model",
                                quote(head->name), quote(weights_.keys.architecture)));
    }
    const OutputTensor& raw = *raw_.at(like);
    contents_.summary.input_bytes += head->stored_bytes();
    add_weight({.name = std::string(gguf::gguf_head),
                .sources = {{&raw.segments.front(), head}},
                .dtype = type_of(*head),
                .mode = ScaleMode::fresh,
                .has_reference = false},
               raw.main_recipe(), *like, type);
  }

  /// Towers go in a GGUF of their own, and llama.cpp does without layers that predict further
  /// tokens.
  bool is_dispensable(const std::string& name) const {
    if (!layout_) return false;
    const auto layer = split_at_number(name);
    const auto layers = weights_.config.model["num_hidden_layers"].count();
    return is_side_name(name) || contains_any(name, {"projector", "rotary_emb.inv_freq"}) ||
           (layer && layers && layer->before.ends_with("layers") && layer->number >= *layers);
  }

  void leave_out_the_rest() {
    for (const OutputTensor& tensor : dense_.tensors) {
      if (used_.contains(&tensor)) continue;
      contents_.left_out.push_back(tensor.name);
      if (is_dispensable(tensor.name)) continue;
      note_mismatch(
          findings_, Code::not_in_reference, tensor,
          "{} is in DENSE but has no place in the reference; --allow not-in-reference leaves it "
          "out",
          quote(tensor.name));
    }
  }

  /// What cannot be encoded is copied, which is right only if the source has the same values.
  void check_copies() {
    ViewList old_values;
    ViewList new_values;
    const OutputTensor* changed = nullptr;
    for (const auto& [model, dense] : unencodable_) {
      if (options_.scales == ScaleMode::fresh || model->units() != dense->units()) changed = model;
      if (changed) break;
      old_values.push_back(view_as(*model, type_of(*dense)));
      new_values.push_back(view_as(*dense, type_of(*dense)));
    }
    if (!changed) changed = find_unequal(old_values, new_values, options_.resources, findings_);
    if (!changed) return;
    const StoredTensor& stored = changed->main_recipe().codes();
    const BlockType* other = stored.blocks ? stand_in_for(*stored.blocks) : nullptr;
    findings_.add(
        Code::unsupported, changed->location(),
        "{} needs new values, but the reference has it as {}, which can only be copied; {}",
        quote(changed->name), stored.type_name(),
        other ? fmt::format("--allow unsupported writes it as {}", other->name)
              : "give --like a GGUF in another type");
  }

  const ModelSet& dense_;
  const SideFiles& files_;
  const ModelSet& reference_;
  const WeightSet& weights_;
  const QuantizeOptions& options_;
  SelfContained& contents_;
  Findings& findings_;
  const GgufLayout* layout_ = nullptr;  // Null if the tensors pair by their stored names.

  // Of the source. No bare name is also a whole one, since it ends in a dot.
  std::vector<DType> types_;
  std::unordered_map<std::string, const OutputTensor*> by_name_;
  std::unordered_set<const OutputTensor*> used_;

  // By the reference's stored tensors.
  std::unordered_map<const StoredTensor*, const OutputTensor*> raw_;
  std::unordered_map<const StoredTensor*, std::vector<Pair>> pairs_;

  std::map<std::string, std::vector<float>> rope_;
  std::vector<Pair> unencodable_;
  std::set<const BlockType*> replaced_types_;
  std::vector<GgufTensor> views_;
};

}  // namespace

StoredTensor blank_tensor(StoredTensor like) {
  static const Constant zeros("", DType::U8, {u64{1} << 60}, std::string(1, '\0'));
  like.file = &zeros;
  like.offset = 0;
  return like;
}

GgufTensors match_gguf_tensors(const Model& dense, const ModelSet& reference,
                               const QuantizeOptions& options, SelfContained& contents,
                               Findings& findings) {
  return GgufMatcher(dense, reference, options, contents, findings).run();
}

}  // namespace unquant::encode
