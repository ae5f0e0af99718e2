#include "adapter/apply.h"

#include <algorithm>

#include "adapter/head.h"
#include "adapter/placement.h"
#include "adapter/tokens.h"
#include "architecture/names.h"
#include "base/hash.h"
#include "tensor/factors.h"

namespace unquant {
namespace {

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

/// `matrix` with the rows of `trained` at the places `tokens`, which may go on past its end.
OutputTensor with_token_rows(const OutputTensor& matrix, const StoredTensor& trained,
                             std::span<const Json> tokens) {
  if (matrix.shape.size() != 2 || trained.shape != Shape{tokens.size(), matrix.shape[1]} ||
      trained.elements() == 0 || !is_dense_float(trained.dtype) || !holds_floats(matrix)) {
    refuse_tensor(trained, "is {} {}, but trainable_token_indices has {} for {}, which is {}",
                  dtype_name(trained.dtype), shape_text(trained.shape),
                  count_of(tokens.size(), "token"), quote(matrix.name), shape_text(matrix.shape));
  }
  if (matrix.segments.size() > 1 || !matrix.updates.empty()) {
    refuse_tensor(trained,
                  "is for {}, which an earlier adapter has changed; merge them one after the other",
                  quote(matrix.name));
  }
  std::map<u64, u64> rows;
  for (size_t i = 0; i < tokens.size(); ++i) {
    const auto token = tokens[i].number() == 0 ? std::optional<u64>(0) : tokens[i].count();
    if (!token || !rows.emplace(*token, i).second)
      fail(Code::bad_adapter, trained.location(),
           "trainable_token_indices has {}, which is no token's id, or has it twice",
           tokens[i].text());
  }

  const u64 width = matrix.shape[1];
  std::vector<OutputTensor> pieces;
  u64 done = 0;
  const auto keep_until = [&](u64 end) {
    if (end > done) pieces.push_back(slice_of(matrix, done * width, {end - done, width}));
    done = std::max(done, end);
  };
  for (const auto& [token, row] : rows) {
    if (token > std::max(done, matrix.shape[0])) {
      refuse_tensor(trained,
                    "is for token {}, but {} has {}; the adapter must save the resized embedding, "
                    "as peft does with save_embedding_layers=True",
                    token, quote(matrix.name), count_of(matrix.shape[0], "row"));
    }
    keep_until(token);
    pieces.push_back(slice_of(OutputTensor(trained), row * width, {1, width}));
    ++done;
  }
  keep_until(matrix.shape[0]);
  return concatenate(std::move(pieces), matrix.name, {done, width});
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
    if (adapter_.saved.empty()) check_no_module_was_trained();
    for (const SavedTensor& saved : adapter_.saved)
      reporting_faults(findings_, [&] { place_saved(saved); });
    for (const TokenTensors& tokens : tokens_) share_tied(tokens);
    for (const auto& [target, saved] : saved_) replace(*target, *saved->stored);
    for (const auto& entry : adapter_.token_rows)
      reporting_faults(findings_, [&] { place_token_rows(entry.first, *entry.second); });

    placed_ = place_modules(adapter_, base_, findings_);
    for (TokenTensors& tokens : tokens_) {
      reporting_faults(findings_, [&] { check_ties(tokens); });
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
    MergeReport::Entry entry{adapter_.path.string(), adapter_.strength};
    std::set<const BaseTensor*> unselected;
    const auto count = [&](const BaseTensor* target, u64& selected) {
      if (target->fate == BaseTensor::Fate::written) ++selected;
      if (target->fate == BaseTensor::Fate::unselected) unselected.insert(target);
    };
    std::set<const BaseTensor*> updated;  // A stack may have an update for each of its experts.
    for (const PlacedUpdate& placed : placed_) updated.insert(placed.target);
    for (const BaseTensor* target : updated) count(target, entry.updated);
    for (const auto& [target, sources] : replaced_by_) count(target, entry.replaced);
    entry.unselected = unselected.size();
    return entry;
  }

 private:
  TokenTensors& tokens_of(const BaseTensor& target) const {
    return *std::ranges::find(tokens_, target.set,
                              [](const TokenTensors& one) { return &one.set; });
  }

  /// peft lists classifiers in `modules_to_save` that a base need not have, so the base decides.
  void check_no_module_was_trained() const {
    const auto lost = std::ranges::find_if(base_.all(), [&](const BaseTensor& tensor) {
      return adapter_.settings.trains_copy_of(without_leaf(tensor.name));
    });
    if (lost == base_.all().end()) return;
    findings_.add(Code::bad_adapter, {adapter_.path.string()},
                  "modules_to_save says that {} was trained, but the adapter lacks it; save the "
                  "adapter again, or take the module off that list",
                  quote(lost->name));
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
      refuse_tensor(stored, "is {}, but {} needs {}", dtype_name(stored.dtype), quote(target.name),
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
    refuse_tensor(stored, "is {}, but {} is {}; {}", shape_text(stored.shape), quote(target.name),
                  shape_text(tensor.shape),
                  only_rows_differ
                      ? "a vocabulary can shrink only by rows that its tokenizer does not use"
                      : "was the adapter trained on this base?");
  }

  /// Whether training changed a copy of the tensor's module, which is then tied to nothing.
  bool is_trained_copy(const SavedTensor& saved) const {
    return !saved.is_base_layer && adapter_.settings.trains_copy_of(without_leaf(saved.name));
  }

  /// Lets a saved tensor replace those that are tied to it too, unless it is a trained copy.
  void share_tied(const TokenTensors& tokens) {
    for (const TokenTensors::Tie& tie : tokens.ties()) {
      for (BaseTensor* from : tie) {
        const auto found = saved_.find(from);
        if (found == saved_.end()) continue;
        const SavedTensor* saved = found->second;
        for (BaseTensor* to : tie) {
          if (to->fate != BaseTensor::Fate::tied && from->fate != BaseTensor::Fate::tied) continue;
          // A saved embedding or head may be a copy even if `modules_to_save` does not list it.
          if (saved->is_base_layer || (are_embeddings(*from, *to) && !is_trained_copy(*saved)))
            saved_.emplace(to, saved);
        }
      }
    }
  }

  static bool are_embeddings(const BaseTensor& a, const BaseTensor& b) {
    return a.wanted() && b.wanted() && a.wanted()->role == WantedTensor::Role::embedding &&
           b.wanted()->role == a.wanted()->role;
  }

  void replace(BaseTensor& target, const StoredTensor& stored) {
    replace(target, {target.name, stored.shape, plain_recipe(stored)}, stored);
  }

  void replace(BaseTensor& target, OutputTensor replacement, const StoredTensor& source) {
    replaced_by_[&target].push_back(&source);
    if (!target.tensor) return;
    OutputTensor& tensor = *target.tensor;
    replacement.replaced =
        tensor.replaced ? tensor.replaced : std::make_shared<const OutputTensor>(tensor);
    tensor = std::move(replacement);
    sign(tensor);
  }

  /// peft gives the trained rows of the input's embedding to all that is tied to it too.
  void place_token_rows(const std::string& module, const StoredTensor& rows) {
    BaseTensor& target = base_.require(module + ".weight", rows);
    TokenTensors& tokens = tokens_of(target);
    std::vector<BaseTensor*> targets{&target};
    const auto has_own = [&](BaseTensor* other) {
      const auto saved = saved_.find(other);
      return (saved != saved_.end() && is_trained_copy(*saved->second)) ||
             std::ranges::any_of(adapter_.token_rows, [&](const auto& entry) {
               return base_.find(entry.first + ".weight", rows) == other;
             });
    };
    for (const TokenTensors::Tie& tie : tokens.ties()) {
      if (&target == tokens.embedding() && std::ranges::count(tie, &target) > 0)
        std::ranges::copy_if(tie, std::back_inserter(targets), std::not_fn(has_own));
    }
    for (BaseTensor* each : targets) {
      if (!each->tensor) continue;
      const Shape before = each->tensor->shape;
      replace(*each, with_token_rows(*each->tensor, rows, adapter_.settings.trained_tokens(module)),
              rows);
      if (each->tensor->shape != before && tokens.has(*each)) tokens.resize(rows);
    }
  }

  void sign(OutputTensor& tensor) const {
    Hash hash;
    hash.add(tensor.adapter_checksum);
    hash.add(adapter_.checksum);
    tensor.adapter_checksum = hash.value();
  }

  const Update* update_for(const BaseTensor* target) const {
    const auto found = std::ranges::find(placed_, target, &PlacedUpdate::target);
    return found == placed_.end() ? nullptr : &found->update;
  }

  /// Unties tensors that now differ. It runs after replacements, and before updates.
  void check_ties(TokenTensors& tokens) {
    for (const TokenTensors::Tie& tie : tokens.ties()) {
      for (BaseTensor* other : std::span(tie).subspan(1)) {
        if (const StoredTensor* cause = what_parts(*tie.front(), *other))
          return tokens.untie(*cause);
      }
    }
  }

  /// The adapter's tensor that makes two tied ones differ, or null.
  const StoredTensor* what_parts(BaseTensor& a, BaseTensor& b) const {
    const Update* of_a = update_for(&a);
    const Update* of_b = update_for(&b);
    const bool same_shape = a.tensor->shape == b.tensor->shape;
    if ((of_a || of_b) && !(of_a && of_b && same_shape && are_same(*of_a, *of_b)))
      return (of_b ? of_b : of_a)->product->a;

    const auto sources_of = [&](const BaseTensor& tensor) {
      const auto found = replaced_by_.find(&tensor);
      return found == replaced_by_.end() ? std::vector<const StoredTensor*>() : found->second;
    };
    if (sources_of(a) == sources_of(b) ||
        (same_shape && holds_floats(*a.tensor) && holds_floats(*b.tensor) &&
         same_values_(*a.tensor, *b.tensor)))
      return nullptr;
    return sources_of(sources_of(b).empty() ? a : b).back();
  }

  const Adapter& adapter_;
  BaseNames& base_;
  std::deque<TokenTensors>& tokens_;
  const SameValues& same_values_;
  Findings& findings_;
  std::unordered_map<BaseTensor*, const SavedTensor*> saved_;
  std::unordered_map<const BaseTensor*, std::vector<const StoredTensor*>> replaced_by_;
  std::vector<PlacedUpdate> placed_;
};

/// A config that the merge has edited must still be that of the merged tensors.
void check_result(const ModelSet& set, const SideFiles& files, Findings& findings) {
  const Path name = set.weights->folder / "config.json";
  const Json config = files.json(name);
  const auto schema =
      set.coverage && set.unselected == 0 ? Schema::of(config, set.tensors.size()) : nullptr;
  if (!schema) return;
  Conformance merged(*schema, set.tensors);
  for (const StoredTensor* zeros : set.dropped) merged.excuse(zeros->name);
  for (Finding& finding :
       merged.findings(config, files.has("modules.json") || !set.weights->folder.empty())) {
    const auto is_same = [&](const Finding& earlier) {
      return earlier.message.starts_with(finding.message);
    };
    if (std::ranges::any_of(findings.all(), is_same) && finding.code != Code::missing_weight)
      continue;
    finding.message.insert(0, "once the adapter is merged, ");
    finding.location.file = set.weights->config.path;
    finding.mild = false;
    findings.add(std::move(finding));
  }
}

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

  MergeReport report;
  SideFiles& files = model.checkpoint.side_files;
  for (const Adapter& adapter : adapters) {
    for (ModelSet& set : model.sets) {
      if (set.weights->folder.empty() && !set.weights->accessory &&
          fit_new_head(adapter, set, loader, files))
        report.new_class = set.schema->class_name;
    }
  }
  BaseNames base(model);
  std::deque<TokenTensors> all_tokens;
  for (ModelSet& set : model.sets) all_tokens.emplace_back(set, base, files);
  std::deque<Application> applications;
  for (const Adapter& adapter : adapters)
    applications.emplace_back(adapter, base, all_tokens, same_values, findings).run();
  if (findings.failed()) return {};

  for (TokenTensors& tokens : all_tokens) {
    tokens.finish(loader);
    tokens.edit_configs();
    if (report.new_class || tokens.was_untied() || tokens.new_size())
      check_result(tokens.set, files, findings);
    report.untied |= tokens.was_untied();
    if (tokens.new_size()) report.vocab_size = tokens.new_size();
  }
  for (const Application& application : applications)
    report.adapters.push_back(application.tally());
  return report;
}

}  // namespace unquant
