#include "adapter/tokens.h"

#include <algorithm>

#include "adapter/adapter.h"
#include "architecture/names.h"
#include "checkpoint/tokens.h"

namespace unquant {
namespace {

bool is_any_head(std::string_view name) {
  return is_head_name(name) ||
         is_one_of(name, {"embed_out.weight", "output.weight", "proj_out.weight"});
}

/// Whether models with an embedding of this name usually call their head lm_head.
bool goes_with_lm_head(const BaseTensor* embedding) {
  return ends_with_any(embedding->name, {"embed_tokens.weight", "wte.weight",
                                         "word_embeddings.weight", "backbone.embeddings.weight"});
}

/// Names a head as a sibling of the model's body: language_model.lm_head for language_model.model.
std::string head_name_beside(std::string_view embedding) {
  std::string wrappers;
  for (const std::string_view component : split(embedding, '.')) {
    if (is_one_of(component, {"model", "transformer"})) return wrappers + "lm_head.weight";
    wrappers.append(component).append(".");
  }
  return "lm_head.weight";
}

std::string_view class_of(const ModelSet& set) {
  if (set.schema) return set.schema->class_name;
  const auto names = set.weights->config.model["architectures"].items();
  return names.empty() ? std::string_view() : names.front().string();
}

/// Whether the class is an encoder or a classifier, and so predicts no tokens.
bool has_no_head(std::string_view name) {
  return ends_with_any(name, {"Model", "Classification", "ForQuestionAnswering"}) &&
         !contains(name, "Head");
}

std::string untied(const Json& config) {
  return with_model_setting(config, "tie_word_embeddings", "false", true);
}

}  // namespace

TokenTensors::TokenTensors(ModelSet& model_set, BaseNames& base, SideFiles& files)
    : set(model_set), files_(files) {
  is_guessed_ =
      !set.schema || set.weights->extent != WeightSet::Extent::whole || !follow_schema(base);
  if (is_guessed_) follow_names(base);
}

/// Returns false if the schema does not know the model's embedding.
bool TokenTensors::follow_schema(BaseNames& base) {
  const Schema& schema = *set.schema;
  std::map<size_t, Tie> stored;
  std::vector<BaseTensor*> embeddings;
  for (BaseTensor& tensor : base.all()) {
    const WantedTensor* wanted = tensor.wanted();
    if (tensor.set != &set || !wanted || !tensor.tensor) continue;
    stored[wanted->tie].push_back(&tensor);
    if (schema.token_axis(*wanted) != 0 || tensor.tensor->shape.empty()) continue;
    members_.push_back(&tensor);
    if (wanted->role == WantedTensor::Role::embedding && stored[wanted->tie].size() == 1)
      embeddings.push_back(&tensor);
  }
  if (members_.empty() && !set.embeddings.inputs.empty()) return false;
  if (embeddings.size() == 1) embedding_ = embeddings.front();

  for (size_t i = 0; i < schema.tensors.size(); ++i) {
    const WantedTensor& wanted = schema.tensors[i];
    const auto tie = stored.find(wanted.tie);
    if (tie != stored.end() && std::ranges::count(tie->second, &wanted, &BaseTensor::wanted) == 0)
      tie->second.push_back(&add_copy(*tie->second.front(), wanted.name, Schema::Place{i}, base));
  }
  for (auto& [number, tie] : stored) {
    if (tie.size() > 1) ties_.push_back(std::move(tie));
  }
  return true;
}

void TokenTensors::follow_names(BaseNames& base) {
  const std::vector<OutputTensor>& inputs = set.embeddings.inputs;
  std::vector<BaseTensor*> embeddings;
  std::vector<BaseTensor*> heads;
  for (BaseTensor& tensor : base.all()) {
    if (tensor.set != &set) continue;
    const bool is_input = std::ranges::count(inputs, tensor.name, &OutputTensor::name) > 0;
    if (is_input && tensor.tensor) embeddings.push_back(&tensor);
    if (is_any_head(tensor.name)) heads.push_back(&tensor);
    if ((is_input || is_any_head(tensor.name) ||
         ends_with_components(tensor.name, "lm_head.bias")) &&
        tensor.tensor && !tensor.tensor->shape.empty())
      members_.push_back(&tensor);
  }
  if (std::ranges::any_of(embeddings, goes_with_lm_head) || class_of(set).empty())
    std::erase_if(embeddings, std::not_fn(goes_with_lm_head));
  if (embeddings.size() != 1 || set.weights->extent != WeightSet::Extent::whole) return;
  embedding_ = embeddings.front();
  const auto flag = set.weights->config.model_setting("tie_word_embeddings").boolean();
  if (heads.empty() && flag != false && !has_no_head(class_of(set))) {
    ties_.push_back(
        {embedding_, &add_copy(*embedding_, head_name_beside(embedding_->name), {}, base)});
  } else if (heads.size() == 1 && heads.front()->tensor && flag == true) {
    // Some loaders go by the flag, and would pass over a stored head that has changed.
    ties_.push_back({embedding_, heads.front()});
  }
}

BaseTensor& TokenTensors::add_copy(const BaseTensor& original, std::string name,
                                   std::optional<Schema::Place> place, BaseNames& base) {
  OutputTensor& copy = copies_.emplace_back(*original.tensor);
  copy.name = std::move(name);
  BaseTensor& added = base.add({copy.name, &set, &copy, BaseTensor::Fate::tied, place});
  if (has(original)) members_.push_back(&added);
  return added;
}

bool TokenTensors::has(const BaseTensor& tensor) const {
  return std::ranges::count(members_, &tensor) > 0;
}

std::optional<u64> TokenTensors::rows() const {
  if (!embedding_ || !has(*embedding_) || !set.weights->folder.empty() || set.weights->accessory)
    return std::nullopt;
  return embedding_->tensor->shape.front();
}

bool TokenTensors::tokenizer_fits(u64 rows) const {
  if (const auto count = token_count(files_)) return *count <= rows;
  return !files_.has(SideGroup::vocabulary_source);
}

bool TokenTensors::can_be_untied() const {
  if (is_guessed_) {
    return copies_.empty() || (goes_with_lm_head(embedding_) &&
                               !ends_with_any(class_of(set), {"ForMaskedLM", "ForPreTraining"}));
  }
  // Some configs tie their tensors whatever the file says.
  const auto after =
      Schema::of(Json::parse(untied(set.weights->config.model), {}), set.schema->tensors.size());
  return after && std::ranges::all_of(ties_, [&](const Tie& tie) {
           const WantedTensor* first = after->find(tie.front()->wanted()->name);
           const WantedTensor* last = after->find(tie.back()->wanted()->name);
           return first && last && first->tie != last->tie;
         });
}

void TokenTensors::untie(const StoredTensor& cause) {
  if (!can_be_untied()) {
    refuse_tensor(
        cause,
        "parts the embedding from the tensors that are tied to it, and a {} is not known to load "
        "them apart; serve the adapter beside its base, or train it with ensure_weight_tying",
        quote(class_of(set)));
  }
  was_untied_ = true;
}

void TokenTensors::check_lengths() {
  const StoredTensor* cause = std::exchange(resized_by_, nullptr);
  if (!cause) return;
  const auto length = [](const BaseTensor* member) { return member->tensor->shape.front(); };
  const BaseTensor* longest = *std::ranges::max_element(members_, {}, length);
  const BaseTensor* shortest = *std::ranges::min_element(members_, {}, length);
  if (length(longest) != length(shortest)) {
    refuse_tensor(*cause,
                  "resizes the vocabulary, so that {} would have {} rows but {} would have {}; the "
                  "adapter must save both, as peft does with save_embedding_layers=True",
                  quote(longest->name), length(longest), quote(shortest->name), length(shortest));
  }
  new_size_ = length(longest);
}

/// BART and its kin add a row of constants to their logits. No adapter saves it, and transformers
/// resizes it by cutting it or by adding zeros.
void TokenTensors::resize_logits_bias() {
  const auto bias = std::ranges::find(set.tensors, "final_logits_bias", &OutputTensor::name);
  if (bias == set.tensors.end() || bias->shape.size() != 2 || bias->shape[0] != 1 ||
      bias->units() == 0 || bias->adapted() || !is_dense_float(bias->stored_dtype()))
    return;
  const u64 kept = std::min(bias->shape[1], *new_size_);
  std::vector<OutputTensor> pieces{slice_of(*bias, 0, {kept})};
  if (kept < *new_size_) {
    set.constants.push_back(std::make_unique<const Constant>(0.0F, *new_size_ - kept));
    pieces.emplace_back(set.constants.back()->tensor());
  }
  const auto before = std::make_shared<const OutputTensor>(*bias);
  *bias = concatenate(std::move(pieces), before->name, {1, *new_size_});
  bias->replaced = before;
}

void TokenTensors::finish(ModelLoader& loader) {
  using enum BaseTensor::Fate;
  if (new_size_ > 0) resize_logits_bias();
  if (!was_untied_) return;
  for (const Tie& tie : ties_) {
    for (BaseTensor* copy : tie) {
      if (copy->fate == tied)
        copy->fate = loader.add_tensor(set, *copy->tensor) ? written : unselected;
    }
  }
}

void TokenTensors::edit_configs() const {
  for (const char* file : {"config.json", "params.json"}) {
    const Path name = set.weights->folder / file;
    if (!(new_size_ || was_untied_) || !files_.json(name).is_object()) continue;
    if (new_size_)
      files_.set_text(name, with_model_setting(files_.json(name), "vocab_size",
                                               std::to_string(*new_size_), false));
    if (was_untied_ && name.filename() == "config.json")
      files_.set_text(name, untied(files_.json(name)));
  }
}

}  // namespace unquant
