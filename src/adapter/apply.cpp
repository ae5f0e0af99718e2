#include "adapter/apply.h"

#include <algorithm>

#include "adapter/placement.h"
#include "architecture/names.h"
#include "base/hash.h"
#include "base/json.h"
#include "checkpoint/tokens.h"
#include "tensor/factors.h"

namespace unquant {
namespace {

// An adapter's effect on the embedding and the head together: their length, and their tie.
//
// A tied model stores one matrix for both. While adapters are applied it has two, which start
// equal. If they end equal the head is dropped again. Otherwise it is written and the config unties
// them, since adding both changes to the one matrix, as peft does, is not the model that was
// trained.

class TokenTensors {
 public:
  /// Adds the head of a tied set to `base`.
  TokenTensors(ModelSet& model_set, BaseNames& base, SideFiles& files);
  TokenTensors(const TokenTensors&) = delete;
  TokenTensors& operator=(const TokenTensors&) = delete;

  /// Whether the tensor has a row for each token.
  bool has(const BaseTensor& tensor) const;

  /// The embedding and the head while they are still tied; otherwise both are null.
  BaseTensor* embedding() const { return is_tied_ ? embedding_ : nullptr; }
  BaseTensor* head() const { return is_tied_ ? head_ : nullptr; }
  bool head_is_stored() const { return !own_head_; }

  /// Unties the head from the embedding because of `cause`. Throws `Error` if no loader is known to
  /// read the untied head.
  void untie(const StoredTensor& cause, bool head_changed);

  /// Whether the tokenizer is known to give no id past so many rows. Many vocabularies are padded,
  /// and resizing one to its tokenizer makes it shorter.
  bool tokenizer_fits(u64 rows) const;

  /// The embedding's row count, if this is the main set, which the top folder's tokenizer serves.
  std::optional<u64> rows() const;

  /// Notes that a saved tensor has another number of rows than the base's.
  void resize(const StoredTensor& saved) { resized_by_ = &saved; }

  /// Throws `Error` if the adapter that resized the vocabulary left one of its tensors behind.
  void check_lengths();

  /// The new number of tokens, if it has changed.
  std::optional<u64> new_size() const { return new_size_; }
  bool was_untied() const { return was_untied_; }

  /// Adds an untied head to the set, which may invalidate pointers to the set's other tensors.
  void finish(ModelLoader& loader);

  void edit_configs() const;

  ModelSet& set;

 private:
  SideFiles& files_;
  std::vector<BaseTensor*> members_;
  BaseTensor* embedding_ = nullptr;
  BaseTensor* head_ = nullptr;
  std::optional<OutputTensor> own_head_;
  bool is_tied_ = false;
  bool was_untied_ = false;
  const StoredTensor* resized_by_ = nullptr;
  std::optional<u64> new_size_;
};

bool is_any_head(std::string_view name) {
  return is_head_name(name) ||
         is_one_of(name, {"embed_out.weight", "output.weight", "proj_out.weight"});
}

/// Whether models with an embedding of this name usually call their head lm_head.
bool goes_with_lm_head(std::string_view embedding) {
  return ends_with_any(embedding, {"embed_tokens.weight", "wte.weight", "word_embeddings.weight",
                                   "backbone.embeddings.weight"});
}

/// Names a head as a sibling of the model's body: language_model.lm_head for language_model.model.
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

/// Whether the architecture is an encoder or a classifier, and so predicts no tokens.
bool has_no_head(std::string_view architecture) {
  return ends_with_any(architecture, {"Model", "Classification", "ForQuestionAnswering"}) &&
         !contains(architecture, "Head");
}

/// Whether the architecture calls its head something other than lm_head, whatever its embedding.
bool has_head_of_its_own(std::string_view architecture) {
  return ends_with_any(architecture, {"ForMaskedLM", "ForPreTraining"});
}

TokenTensors::TokenTensors(ModelSet& model_set, BaseNames& base, SideFiles& files)
    : set(model_set), files_(files) {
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

    // Write each setting even if the config omits it, since its default no longer holds.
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

/// Whether two updates, for tensors of one shape, add the same values.
bool are_same(const Update& x, const Update& y) {
  if (x.scale != y.scale || x.rescales || y.rescales || x.product->rank != y.product->rank)
    return false;
  const Factors first(*x.product);
  const Factors second(*y.product);
  return first.left == second.left && first.right == second.right;
}

/// Reshapes a dense tensor's flat recipe into rows of `columns`, so that it is read in whole rows.
void cut_into_rows(OutputTensor& tensor, u64 columns) {
  Segment& segment = tensor.segments.front();
  if (tensor.segments.size() == 1 && tensor.is_stored_as(segment.recipe.codes().dtype) &&
      segment.count == segment.recipe.units())
    reshape(segment.recipe, segment.count / columns, columns);
}

/// Applies one adapter to the base, and counts what it changes.
class Application {
 public:
  Application(const Adapter& adapter, BaseNames& base, std::deque<TokenTensors>& tokens,
              const SameValues& same_values, Findings& findings)
      : adapter_(adapter),
        base_(base),
        tokens_(tokens),
        same_values_(same_values),
        findings_(findings) {}

  void run() {
    for (const SavedTensor& saved : adapter_.saved)
      reporting_faults(findings_, [&] { place_saved(saved); });
    for (const TokenTensors& tokens : tokens_) share_base_layer(tokens);
    for (const auto& [target, saved] : saved_) replace(*target, *saved->stored);

    placed_ = place_modules(adapter_, base_, findings_);
    for (TokenTensors& tokens : tokens_) {
      reporting_faults(findings_, [&] { check_tie(tokens); });
      reporting_faults(findings_, [&] { tokens.check_lengths(); });
      const auto count = adapter_.files.grown_token_count;
      if (const auto rows = tokens.rows(); count && rows && *count > *rows) {
        findings_.add(Code::token_range, {adapter_.path.string()},
                      "its tokenizer has {} tokens, but the embedding has {} rows, so the new ones "
                      "would crash the model; the adapter must save the resized embedding, as peft "
                      "does with save_embedding_layers=True",
                      *count, *rows);
      }
    }
    for (const auto& [target, update] : placed_) {
      if (!target->tensor) continue;
      cut_into_rows(*target->tensor, update.product->columns);
      target->tensor->updates.push_back(update);
      sign(*target->tensor);
    }
  }

  MergeReport::Entry tally() const {
    MergeReport::Entry entry{adapter_.path.string()};
    std::set<const BaseTensor*> unselected;
    const auto count = [&](const BaseTensor* target, u64& selected) {
      if (target->fate == BaseTensor::Fate::written) ++selected;
      if (target->fate == BaseTensor::Fate::unselected) unselected.insert(target);
    };
    std::set<const BaseTensor*> updated;  // A stack may have an update for each of its experts.
    for (const PlacedUpdate& placed : placed_) updated.insert(placed.target);
    for (const BaseTensor* target : updated) count(target, entry.updated);
    for (const auto& [target, saved] : saved_) count(target, entry.replaced);
    entry.unselected = unselected.size();
    return entry;
  }

 private:
  TokenTensors& tokens_of(const BaseTensor& target) const {
    return *std::ranges::find(tokens_, target.set,
                              [](const TokenTensors& one) { return &one.set; });
  }

  void place_saved(const SavedTensor& saved) {
    const StoredTensor& stored = *saved.stored;
    BaseTensor& target = base_.require(saved.name, stored);
    if (target.tensor) check_fit(stored, target);
    const auto [earlier, is_new] = saved_.emplace(&target, &saved);
    if (is_new) return;
    // Some versions of peft save a module twice.
    const StoredTensor& other = *earlier->second->stored;
    if (other.shape != stored.shape || !is_dense_float(stored.dtype) ||
        !is_dense_float(other.dtype) || !same_values_(OutputTensor(other), OutputTensor(stored))) {
      fail(Code::bad_adapter, stored.location(), "{} and {} would both replace {}",
           quote(other.name), quote(stored.name), quote(target.name));
    }
  }

  void check_fit(const StoredTensor& stored, const BaseTensor& target) const {
    const OutputTensor& tensor = *target.tensor;
    if (holds_floats(tensor) ? !is_dense_float(stored.dtype)
                             : stored.dtype != tensor.stored_dtype()) {
      fail(Code::bad_adapter, stored.location(), "{} is {}, but {} needs {}", quote(stored.name),
           dtype_name(stored.dtype), quote(target.name),
           holds_floats(tensor) ? "a dense float" : dtype_name(tensor.stored_dtype()));
    }
    if (stored.shape == tensor.shape) return;
    TokenTensors& tokens = tokens_of(target);
    const bool only_rows_differ =
        tokens.has(target) && stored.rank() == tensor.shape.size() &&
        std::equal(stored.shape.begin() + 1, stored.shape.end(), tensor.shape.begin() + 1);
    if (only_rows_differ &&
        (stored.shape[0] > tensor.shape[0] || tokens.tokenizer_fits(stored.shape[0])))
      return tokens.resize(stored);
    fail(Code::bad_adapter, stored.location(), "{} is {}, but {} is {}; {}", quote(stored.name),
         shape_text(stored.shape), quote(target.name), shape_text(tensor.shape),
         only_rows_differ
             ? "a vocabulary can shrink only by rows that its tokenizer.json does not use"
             : "was the adapter trained on this base?");
  }

  /// A base layer saved for a tied embedding or head was their shared matrix, so it replaces both.
  void share_base_layer(const TokenTensors& tokens) {
    if (!tokens.head() || tokens.head_is_stored()) return;
    for (const auto& [from, to] : {std::pair(tokens.head(), tokens.embedding()),
                                   std::pair(tokens.embedding(), tokens.head())}) {
      const auto saved = saved_.find(from);
      if (saved != saved_.end() && saved->second->is_base_layer) saved_.emplace(to, saved->second);
    }
  }

  void replace(const BaseTensor& target, const StoredTensor& stored) const {
    if (!target.tensor) return;
    OutputTensor& tensor = *target.tensor;
    OutputTensor replacement(target.name, stored.shape, plain_recipe(stored));
    replacement.replaced =
        tensor.replaced ? tensor.replaced : std::make_shared<const OutputTensor>(tensor);
    tensor = std::move(replacement);
    sign(tensor);
  }

  void sign(OutputTensor& tensor) const {
    Hash hash;
    hash.add(tensor.adapter_checksum);
    hash.add(adapter_.checksum);
    tensor.adapter_checksum = hash.value();
  }

  const StoredTensor* saved_for(BaseTensor* target) const {
    const auto found = saved_.find(target);
    return found == saved_.end() ? nullptr : found->second->stored;
  }

  const Update* update_for(const BaseTensor* target) const {
    const auto found = std::ranges::find(placed_, target, &PlacedUpdate::target);
    return found == placed_.end() ? nullptr : &found->update;
  }

  /// Unties the head if it and the embedding now differ. Runs after replacements, before updates.
  void check_tie(TokenTensors& tokens) const {
    if (!tokens.head()) return;
    const OutputTensor& embedding = *tokens.embedding()->tensor;
    const OutputTensor& head = *tokens.head()->tensor;
    const StoredTensor* saved_embedding = saved_for(tokens.embedding());
    const StoredTensor* saved_head = saved_for(tokens.head());
    const Update* of_embedding = update_for(tokens.embedding());
    const Update* of_head = update_for(tokens.head());
    const bool head_changed = of_head || (saved_head && saved_head != saved_embedding);

    const bool same_shape = embedding.shape == head.shape;
    if ((of_embedding || of_head) &&
        !(of_embedding && of_head && same_shape && are_same(*of_embedding, *of_head)))
      return tokens.untie(*(of_head ? of_head : of_embedding)->product->a, head_changed);
    if (saved_embedding != saved_head &&
        !(same_shape && holds_floats(head) && holds_floats(embedding) &&
          same_values_(embedding, head)))
      tokens.untie(*(saved_head ? saved_head : saved_embedding), head_changed);
  }

  const Adapter& adapter_;
  BaseNames& base_;
  std::deque<TokenTensors>& tokens_;
  const SameValues& same_values_;
  Findings& findings_;
  std::unordered_map<BaseTensor*, const SavedTensor*> saved_;
  std::vector<PlacedUpdate> placed_;
};

}  // namespace

MergeReport apply_adapters(std::span<const Adapter> adapters, Model& model, ModelLoader& loader,
                           const SameValues& same_values, Findings& findings) {
  for (const Adapter& adapter : adapters) {
    std::erase_if(model.sets, [&](const ModelSet& set) {
      return std::ranges::any_of(adapter.files.replaced_folders, [&](const Path& folder) {
        return lies_in(set.weights->folder, folder);
      });
    });
  }

  BaseNames base(model);
  std::deque<TokenTensors> all_tokens;
  for (ModelSet& set : model.sets) all_tokens.emplace_back(set, base, model.checkpoint.side_files);
  std::deque<Application> applications;
  for (const Adapter& adapter : adapters)
    applications.emplace_back(adapter, base, all_tokens, same_values, findings).run();
  if (findings.failed()) return {};

  MergeReport report;
  for (TokenTensors& tokens : all_tokens) {
    tokens.finish(loader);
    tokens.edit_configs();
    report.untied |= tokens.was_untied();
    if (tokens.new_size()) report.vocab_size = tokens.new_size();
  }
  for (const Application& application : applications)
    report.adapters.push_back(application.tally());
  return report;
}

}  // namespace unquant
