#include "formats/recognize.h"

#include <algorithm>
#include <unordered_map>

#include "base/buffer.h"
#include "base/threads.h"
#include "formats/config_keys.h"
#include "formats/descriptors.h"
#include "tensor/byte_ranges.h"

namespace unquant {

std::optional<std::string> owner_of(const Scope& scope, const StoredTensor& tensor) {
  const std::string_view name = tensor.name;
  if (vocabulary().parts.contains(last_component(name))) return weight_beside(name);
  for (const std::string_view suffix : vocabulary().part_suffixes) {
    if (name.ends_with(suffix)) return strip_suffix(name, suffix);
  }
  for (const Family& family : families()) {
    if (auto owner = family.owner_of ? family.owner_of(scope, tensor) : std::nullopt) return owner;
  }
  return std::nullopt;
}

bool is_run_time_extra(const Scope& scope, const StoredTensor& tensor) {
  return vocabulary().run_time_extras.contains(last_component(tensor.name)) ||
         std::ranges::any_of(families(), [&](const Family& family) {
           return family.is_run_time_extra && family.is_run_time_extra(scope, tensor);
         });
}

namespace {

/// Whether a part whose weight does not use it can be dropped with no change to the model.
bool is_idle_part(const Scope& scope, const StoredTensor& part, const std::string& owner) {
  if (std::ranges::any_of(vocabulary().input_scalings,
                          [&](auto ending) { return part.name.ends_with(ending); }))
    return false;
  if (scope.about.stored_dense) return true;
  const StoredTensor* weight = scope.weights.find(owner);
  if (!weight || !is_dense_float(weight->dtype)) return false;
  return scope.about.partly_dense || std::ranges::any_of(families(), [&](const Family& family) {
           return family.is_placeholder && family.is_placeholder(scope, part);
         });
}

/// Whether the codes of `weight` are in a shard that is known but not at hand.
bool is_in_lost_shard(const Scope& scope, const std::string& weight) {
  const auto& lost = scope.weights.unavailable;
  const auto has_any = [&](std::string_view stem, const Names& endings) {
    return std::ranges::any_of(
        endings, [&](auto ending) { return lost.contains(std::string(stem).append(ending)); });
  };
  return lost.contains(weight) || has_any(weight, vocabulary().code_suffixes) ||
         has_any(module_of(weight), vocabulary().codes);
}

/// What rules out decoding whatever the tensors are: a method or a layout that is not supported.
std::optional<Finding> find_refusal(const Description& about) {
  std::string reason;
  try {
    for (const Family& family : families()) {
      if (reason.empty() && family.refusal) reason = family.refusal(about);
    }
    const std::string method = stated_word(about.setting("quant_method"), "quant_method");
    if (reason.empty() && !about.family && !method.empty())
      reason = "the quantization method " + quote(method);
  } catch (const Error& error) {
    return make_finding(error.finding().code, about.location(), "{}", error.what());
  }
  if (reason.empty()) return std::nullopt;
  return make_finding(Code::unsupported, about.location(),
                      "{} is not supported, so the weights cannot be decoded; {}", reason,
                      other_release_advice);
}

void prefetch_descriptors(const Description& about) {
  const auto most_of = [&](auto Family::*inspected) {
    return [&about, inspected](const StoredTensor& tensor) {
      u64 bytes = 0;
      for (const Family& family : families()) {
        if (family.*inspected) bytes = std::max(bytes, (family.*inspected)(about, tensor));
      }
      return bytes;
    };
  };
  prefetch(about.weights, most_of(&Family::bytes_inspected));
  prefetch(about.weights, most_of(&Family::last_bytes_inspected), TensorEnd::last);
}

class Recognizer {
 public:
  Recognizer(const Description& about, const FormatOptions& options)
      : weights_(about.weights), about_(about), scope_{about.weights, about, options} {}

  /// With any `refusals`, nothing is recognised and every tensor is described as it is stored.
  Recognition run(std::vector<Finding> refusals) {
    result_.tensors.reserve(weights_.own_count);
    prefer_huge_pages(result_.tensors.data(), weights_.own_count * sizeof(OutputTensor));
    result_.findings = std::move(refusals);
    if (result_.findings.empty()) recognize_weights();
    scope_.for_each_unclaimed([&](const StoredTensor& tensor) {
      if (weights_.is_of_model(tensor)) list_for(tensor).push_back(as_stored(tensor));
    });
    if (rearrange_ && !about_.keeps_stored_names) rearrange_(about_, result_);
    put_in_order();
    check_clashes();
    check_foreign_names();
    for (const Shard& shard : weights_.shards)
      std::ranges::copy(shard.header.unreadable, std::back_inserter(result_.findings));
    return std::move(result_);
  }

 private:
  template <class... Args>
  void report(Code code, Location location, fmt::format_string<Args...> message, Args&&... args) {
    result_.findings.push_back(
        make_finding(code, std::move(location), message, std::forward<Args>(args)...));
  }

  static OutputTensor as_stored(const StoredTensor& tensor) {
    const bool has_kernel = is_output_type(tensor.dtype);
    return tensor.transposed && has_kernel ? transpose(OutputTensor(*tensor.transposed))
                                           : OutputTensor(tensor);
  }

  void recognize_weights() {
    if (!scope_.options.pairs.empty()) {
      for (const Family& family : families()) apply(family, family.recognize_first);
    }
    if (scope_.options.detect) {
      for (const Family& family : families()) apply(family, family.recognize);
      settle_leftovers();
    }
    last_pass_ = true;
    for (const Family& family : families()) {
      const size_t first = result_.tensors.size();
      apply(family, family.recognize_last);
      if (family.review)
        family.review(scope_, std::span(result_.tensors).subspan(first), result_.findings);
    }
    check_config();
  }

  void apply(const Family& family, void (*recognize)(Weight&)) {
    if (!recognize) return;
    Weight weight(scope_);
    for (size_t i = 0; i < weights_.tensors.size(); ++i) {
      if (scope_.claimed[i]) continue;
      weight.reset(i);
      try {
        recognize(weight);
        if (weight.begun()) accept(family, weight);
      } catch (const Error& error) {
        if (info(error.finding().code).topic == Topic::environment) throw;
        refuse(weight, error.finding());
      }
    }
  }

  void accept(const Family& family, Weight& weight) {
    check_interrupt();
    check_recipe(weight.recipe);
    if (!weights_.is_of_model(weight.codes())) return;
    if (weight.recipe.quantized()) {
      note_codes();
      weight.recipe.family = static_cast<size_t>(&family - families().data());
      result_.quantized = true;
      result_.prefers_f16 |= weight.prefers_f16;
      result_.self_describing |= family.self_describing;
      if (family.rearrange) rearrange_ = family.rearrange;
    }
    // Repaired and dropped tensors may lie in this shard even if the codes do not.
    for (OutputTensor& tensor : weight.repaired) {
      if (weights_.owns(tensor.first_codes())) result_.tensors.push_back(std::move(tensor));
    }
    std::ranges::copy_if(weight.dropped, std::back_inserter(result_.dropped),
                         [&](const StoredTensor* tensor) { return weights_.owns(*tensor); });
    const StoredTensor& codes = weight.codes();
    list_for(codes).emplace_back(std::move(weight.name), std::move(weight.shape),
                                 std::move(weight.recipe));
    if (!weights_.owns(codes)) return;
    if (why_foreign_.empty() && family.why_foreign) why_foreign_ = family.why_foreign(about_);
    std::ranges::move(weight.findings, std::back_inserter(result_.findings));
  }

  std::vector<OutputTensor>& list_for(const StoredTensor& codes) {
    return weights_.owns(codes) ? result_.tensors : result_.borrowed;
  }

  void note_codes() {
    has_codes_ = true;
    scope_.found_quantized |= !last_pass_;
  }

  void refuse(Weight& weight, Finding finding) {
    if (!weight.begun()) weight.begin(weight.codes().name);
    if (weights_.is_of_model(weight.codes())) note_codes();
    refused_modules_.emplace(module_of(weight.name));
    refused_modules_.emplace(weight.name);
    if (!weights_.owns(weight.codes())) return;
    if (finding.location.file.empty()) {
      finding.location.file = weight.codes().file->path();
      finding.message = fmt::format("{}: {}", quote(weight.name), finding.message);
    }
    finding.location.tensor = weight.name;
    result_.findings.push_back(std::move(finding));
    result_.refused.push_back({weight.name, weight.recipe.parts});
  }

  /// Drops what a dense model has no use for, and reports the parts that have lost their weight.
  void settle_leftovers() {
    const bool quantized =
        scope_.has_quantized_weights() || about_.declared || about_.labels_layers;
    scope_.for_each_unclaimed([&](const StoredTensor& tensor) {
      const auto owner = owner_of(scope_, tensor);
      if (!owner && !(quantized && is_run_time_extra(scope_, tensor))) return;
      scope_.claim(tensor);
      if (!weights_.owns(tensor)) return;
      if (!owner || is_idle_part(scope_, tensor, *owner)) {
        result_.dropped.push_back(&tensor);
      } else if (!refused_modules_.contains(std::string(module_of(*owner))) &&
                 !refused_modules_.contains(*owner) && !is_in_lost_shard(scope_, *owner)) {
        report(Code::orphan_scale, {tensor.file->path(), *owner},
               "{} belongs to a quantized weight, but {}", quote(tensor.name),
               weights_.find(*owner) ? quote(*owner) + " does not use it; was it converted before?"
                                     : "there is none; is a shard missing?");
      }
    });
  }

  void check_config() {
    const bool stated = about_.declared || about_.config.model.has("quantization_config");
    if (!stated || has_codes_ || about_.stored_dense || weights_.config.is_borrowed) return;
    if (!scope_.options.detect) {
      report(Code::unsupported, about_.location(),
             "the config declares quantization, but --no-detect would leave every weight as it is "
             "stored; leave that flag out, or pair the weights with --scale");
    } else if (weights_.extent == WeightSet::Extent::whole) {
      report(
          Code::stale_config,
          about_.declared ? Location{about_.settings().front().file} : about_.location(),
          "it says that the model is quantized, but no weight is, so loaders fail or quantize it "
          "again; remove {}",
          about_.config.model_setting("quantization_config").is_set()
              ? "quantization_config"
              : "its quantization settings");
    }
  }

  void put_in_order() {
    std::vector<std::pair<size_t, OutputTensor*>> order;
    order.reserve(result_.tensors.size());
    for (OutputTensor& tensor : result_.tensors)
      order.emplace_back(weights_.position.find(tensor.first_codes().name).value_or(0), &tensor);
    if (std::ranges::is_sorted(order)) return;
    std::ranges::sort(order);
    std::vector<OutputTensor> sorted;
    sorted.reserve(order.size());
    for (const auto& entry : order) sorted.push_back(std::move(*entry.second));
    result_.tensors = std::move(sorted);
  }

  void check_clashes() {
    std::unordered_map<std::string_view, const StoredTensor*> renamed;
    for (const OutputTensor& tensor : result_.tensors) {
      const StoredTensor& codes = tensor.first_codes();
      if (tensor.name == codes.name) continue;
      const auto [earlier, is_new] = renamed.emplace(tensor.name, &codes);
      const StoredTensor* other = is_new ? weights_.find(tensor.name) : earlier->second;
      if ((other && weights_.is_of_model(*other)) || tensor.name == "__metadata__") {
        report(Code::name_clash, tensor.location(),
               "both {} and {} would become {}; remove the stale one", quote(codes.name),
               quote(other ? other->name : tensor.name), quote(tensor.name));
      }
    }
  }

  void check_foreign_names() {
    if (why_foreign_.empty()) return;
    report(Code::foreign_names, about_.location(),
           "the result would not load as a {} model: {}; --allow foreign-names decodes it under "
           "the stored names, for you to rename",
           quote(about_.model_type), why_foreign_);
  }

  const WeightSet& weights_;
  const Description& about_;
  Scope scope_;
  Recognition result_;
  bool has_codes_ = false;  // Whether any weight is quantized, decodable or not.
  bool last_pass_ = false;
  std::string_view why_foreign_;  // Why the dense class would not load what was decoded, if so.
  decltype(Family::rearrange) rearrange_ = nullptr;
  std::unordered_set<std::string> refused_modules_;
};

}  // namespace

u64 RefusedWeight::stored_bytes() const {
  u64 bytes = 0;
  for (const StoredTensor* part : parts) bytes += part->bytes;
  return bytes;
}

Recognition recognize(const Description& about, const FormatOptions& options) {
  const std::optional<Finding> refusal = find_refusal(about);
  KeyReview keys = review_keys(about, refusal ? refusal->message : "");
  std::vector<Finding> refusals = std::move(keys.refused);
  if (refusal) refusals.insert(refusals.begin(), *refusal);

  if (!refusal && options.detect) prefetch_descriptors(about);
  Recognition result = Recognizer(about, options).run(refusal ? refusals : std::vector<Finding>());
  // If the config is stale and no weight is quantized, its keys do not matter.
  if (std::ranges::count(result.findings, Code::stale_config, &Finding::code) > 0) return result;
  // Run again without recognition, since the faults that a refused key causes would only mislead.
  if (!refusal && !refusals.empty()) result = Recognizer(about, options).run(refusals);
  std::ranges::move(keys.unknown, std::back_inserter(result.findings));
  return result;
}

}  // namespace unquant
