#include "adapter/token_tensors.h"

#include <algorithm>

#include "architecture/names.h"
#include "base/json_text.h"
#include "checkpoint/tokens.h"

namespace unquant {
namespace {

bool is_any_head(std::string_view name) {
  return is_head_name(name) ||
         is_one_of(name, {"embed_out.weight", "output.weight", "proj_out.weight"});
}

/// The models that name their embedding so name their head lm_head, with few exceptions.
bool goes_with_lm_head(std::string_view embedding) {
  return ends_with_any(embedding, {"embed_tokens.weight", "wte.weight", "word_embeddings.weight",
                                   "backbone.embeddings.weight"});
}

/// A head stands beside the body of its model: language_model.lm_head by language_model.model.
std::string head_name_beside(std::string_view embedding, std::string_view architecture) {
  if (architecture.starts_with("Whisper")) return "proj_out.weight";
  std::string wrappers;
  for (const std::string_view component : split(embedding, '.')) {
    if (is_one_of(component, {"model", "transformer"})) return wrappers + "lm_head.weight";
    wrappers.append(component).append(".");
  }
  return "lm_head.weight";
}

std::string_view architecture_of(const Config& config) {
  const auto names = config.model["architectures"].items();
  return names.empty() ? std::string_view() : names.front().string();
}

/// An encoder or a classifier, which predicts no tokens.
bool has_no_head(std::string_view architecture) {
  return ends_with_any(architecture, {"Model", "Classification", "ForQuestionAnswering"}) &&
         !contains(architecture, "Head");
}

/// Those exceptions.
bool has_head_of_its_own(std::string_view architecture) {
  return ends_with_any(architecture, {"ForMaskedLM", "ForPreTraining"});
}

}  // namespace

TokenTensors::TokenTensors(ModelSet& model_set, BaseNames& base, SideFiles& files)
    : set(model_set), files_(files) {
  const std::vector<OutputTensor>& inputs = set.embeddings.inputs;
  std::vector<BaseTensor*> embeddings;
  std::vector<BaseTensor*> heads;
  for (BaseTensor& tensor : base.all()) {
    if (tensor.set != &set) continue;
    const bool is_input = std::ranges::count(inputs, tensor.name, &OutputTensor::name) > 0;
    if (is_input) embeddings.push_back(&tensor);
    if (is_any_head(tensor.name)) heads.push_back(&tensor);
    if ((is_input || is_any_head(tensor.name) ||
         ends_with_components(tensor.name, "lm_head.bias")) &&
        tensor.tensor && !tensor.tensor->shape.empty())
      members_.push_back(&tensor);
  }
  const auto is_usual = [](const BaseTensor* tensor) { return goes_with_lm_head(tensor->name); };
  if (std::ranges::any_of(embeddings, is_usual) || architecture_of(set.weights->config).empty())
    std::erase_if(embeddings, std::not_fn(is_usual));
  if (embeddings.size() != 1 || set.weights->extent != WeightSet::Extent::whole) return;
  embedding_ = embeddings.front();
  const auto flag = set.weights->config.model_setting("tie_word_embeddings").boolean();
  if (heads.empty() && flag != false) {
    own_head_ = *embedding_->tensor;
    own_head_->name = head_name_beside(embedding_->name, architecture_of(set.weights->config));
    base.add({own_head_->name, &set, &*own_head_, BaseTensor::Fate::tied});
    head_ = &base.all().back();
    if (has(*embedding_)) members_.push_back(head_);
  } else if (heads.size() == 1 && heads.front()->tensor && flag == true) {
    // Some loaders go by the flag, and would pass over a stored head that has changed.
    head_ = heads.front();
  }
  is_tied_ = head_ != nullptr;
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
  return token_count(files_).value_or(UINT64_MAX) <= rows;
}

void TokenTensors::untie(const StoredTensor& cause, bool head_changed) {
  const std::string_view architecture = architecture_of(set.weights->config);
  if (own_head_ && !head_changed && has_no_head(architecture)) {
    std::erase(members_, head_);
    return;
  }
  if (own_head_ && (has_head_of_its_own(architecture) || !goes_with_lm_head(embedding_->name))) {
    fail(
        Code::bad_adapter, cause.location(),
        "{} parts the embedding from the head that is tied to it, and where {} loads such a "
        "head from is not known; save the base with tie_word_embeddings false, and merge into that",
        quote(cause.name), quote(architecture));
  }
  is_tied_ = false;
  was_untied_ = true;
}

void TokenTensors::check_lengths() {
  const StoredTensor* cause = std::exchange(resized_by_, nullptr);
  if (!cause) return;
  const auto length = [](const BaseTensor* member) { return member->tensor->shape.front(); };
  const BaseTensor* longest = *std::ranges::max_element(members_, {}, length);
  const BaseTensor* shortest = *std::ranges::min_element(members_, {}, length);
  if (length(longest) != length(shortest)) {
    fail(Code::bad_adapter, cause->location(),
         "{} resizes the vocabulary, so that {} would have {} rows but {} would have {}; the "
         "adapter must "
         "save both, as peft does with save_embedding_layers=True",
         quote(cause->name), quote(longest->name), length(longest), quote(shortest->name),
         length(shortest));
  }
  new_size_ = length(longest);
}

void TokenTensors::finish(ModelLoader& loader) {
  if (!was_untied_ || !own_head_) return;
  const bool selected = loader.selects(*set.weights, head_->name);
  head_->fate = selected ? BaseTensor::Fate::written : BaseTensor::Fate::unselected;
  if (selected) set.tensors.push_back(*own_head_);
  if (!selected) ++set.unselected;
}

void TokenTensors::edit_configs() const {
  if (!new_size_ && !was_untied_) return;
  for (const char* file : {"config.json", "params.json"}) {
    const Path name = set.weights->folder / file;
    const Json config = files_.json(name);
    if (!config.is_object()) continue;

    // A setting that is left out has a default, which no longer holds.
    const bool is_nested = config["text_config"].is_object();
    const auto state = [&](std::string_view key, const std::string& value, bool at_top) {
      if (at_top) files_.set_member(name, key, value);
      if (is_nested) files_.set_member(name, key, value, "text_config");
    };
    if (new_size_)
      state("vocab_size", std::to_string(*new_size_), !is_nested || config.has("vocab_size"));
    if (was_untied_ && name.filename() == "config.json")
      state("tie_word_embeddings", "false", true);
  }
}

}  // namespace unquant
