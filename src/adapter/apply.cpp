#include "adapter/apply.h"

#include <algorithm>

#include "adapter/placement.h"
#include "adapter/token_tensors.h"
#include "base/hash.h"
#include "engine/merger.h"

namespace unquant {
namespace {

/// Whether they add the same to tensors of one shape.
bool are_same(const Update& x, const Update& y) {
  if (x.scale != y.scale || x.rescales || y.rescales || x.product->rank != y.product->rank)
    return false;
  const Factors first(*x.product);
  const Factors second(*y.product);
  return first.left == second.left && first.right == second.right;
}

/// Gives a dense tensor real rows, so that it is read in whole ones.
void cut_into_rows(OutputTensor& tensor, u64 columns) {
  Segment& segment = tensor.segments.front();
  if (tensor.segments.size() == 1 && tensor.is_stored_as(segment.recipe.codes().dtype) &&
      segment.count == segment.recipe.units())
    reshape(segment.recipe, segment.count / columns, columns);
}

/// The work of one adapter.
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

  /// What lay under a LoRA on either half of a tied pair was the one matrix of both.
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

  /// Between the replacements and the updates.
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
