#include "formats/recognize.h"

#include <algorithm>
#include <unordered_map>

#include "core/buffer.h"
#include "core/interrupt.h"
#include "formats/weight.h"
#include "recipe/byte_ranges.h"

namespace unquant {
namespace {

bool is_numbered_expert(std::string_view name) {
  const size_t experts = name.find(".experts.");
  if (experts == std::string_view::npos) return false;
  for (size_t dot = experts; dot != std::string_view::npos; dot = name.find('.', dot + 1)) {
    if (is_digits(name.substr(dot + 1, 1))) return true;
  }
  return false;
}

class Recognizer {
 public:
  Recognizer(const Description& about, const FormatOptions& options)
      : weights_(about.weights), about_(about), scope_{about.weights, about, options} {}

  Recognition run() {
    result_.tensors.reserve(weights_.own_count);
    prefer_huge_pages(result_.tensors.data(), weights_.own_count * sizeof(OutputTensor));
    if (accepts_description()) recognize_weights();
    scope_.for_each_unclaimed([&](const StoredTensor& tensor) {
      if (weights_.owns(tensor)) result_.tensors.emplace_back(tensor);
    });
    put_in_order();
    check_clashes();
    check_foreign_names();
    return std::move(result_);
  }

 private:
  template <class... Args>
  void report(Code code, Location location, fmt::format_string<Args...> message, Args&&... args) {
    result_.findings.push_back(
        make_finding(code, std::move(location), message, std::forward<Args>(args)...));
  }

  std::string find_refusal() const {
    for (const Family& family : families()) {
      std::string reason = family.refusal ? family.refusal(about_) : "";
      if (!reason.empty()) return reason;
    }
    const std::string method = stated_word(about_.setting("quant_method"), "quant_method");
    return about_.family || method.empty() ? "" : "the quantization method " + quote(method);
  }

  bool accepts_description() {
    try {
      const std::string reason = find_refusal();
      if (reason.empty()) return true;
      report(Code::unsupported, about_.location(),
             "{} is not supported, so the weights cannot be decoded", reason);
    } catch (const Error& error) {
      report(error.finding().code, about_.location(), "{}", error.what());
    }
    return false;
  }

  void recognize_weights() {
    if (!scope_.options.pairs.empty()) {
      for (const Family& family : families()) apply(family, family.recognize_first);
    }
    if (scope_.options.detect) {
      for (const Family& family : families()) apply(family, family.recognize);
      settle_leftovers();
    }
    scope_.found_quantized = found_quantized_;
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
    found_quantized_ = result_.quantized = true;
    result_.prefers_f16 |= weight.prefers_f16;
    if (!weights_.owns(weight.codes())) return;
    if (decoders_.empty() || decoders_.back() != &family) decoders_.push_back(&family);
    result_.tensors.emplace_back(std::move(weight.name), std::move(weight.shape),
                                 std::move(weight.recipe));
    std::ranges::move(weight.repaired, std::back_inserter(result_.tensors));
    std::ranges::copy(weight.dropped, std::back_inserter(result_.dropped));
  }

  void refuse(Weight& weight, Finding finding) {
    if (!weight.begun()) weight.begin(weight.codes().name);
    found_quantized_ |= weights_.is_of_model(weight.codes());
    refused_modules_.emplace(module_of(weight.name));
    if (!weights_.owns(weight.codes())) return;
    if (finding.location.file.empty()) {
      finding.location.file = weight.codes().file->path();
      finding.message = fmt::format("{}: {}", quote(weight.name), finding.message);
    }
    finding.location.tensor = weight.name;
    result_.findings.push_back(std::move(finding));
    result_.refused.push_back({weight.name, weight.recipe.parts});
  }

  /// If `tensor` only makes sense as part of a quantized weight: the dense name of that weight.
  std::optional<std::string> owner_of(const StoredTensor& tensor) const {
    const std::string_view name = tensor.name;
    if (vocabulary().parts.contains(last_component(name)))
      return std::string(module_of(name)) + "weight";
    for (const std::string_view suffix : vocabulary().part_suffixes) {
      if (name.ends_with(suffix)) return strip_suffix(name, suffix);
    }
    for (const Family& family : families()) {
      if (auto owner = family.owner_of ? family.owner_of(scope_, tensor) : std::nullopt)
        return owner;
    }
    return std::nullopt;
  }

  bool is_run_time_extra(const StoredTensor& tensor) const {
    return vocabulary().run_time_extras.contains(last_component(tensor.name)) ||
           std::ranges::any_of(families(), [&](const Family& family) {
             return family.is_run_time_extra && family.is_run_time_extra(scope_, tensor);
           });
  }

  /// Drops what a dense model has no use for, and reports the parts that have lost their weight.
  void settle_leftovers() {
    const bool quantized =
        found_quantized_ || about_.declared || about_.labels_layers ||
        std::ranges::any_of(weights_.tensors, [](const auto* t) { return is_fp8(t->dtype); });
    scope_.for_each_unclaimed([&](const StoredTensor& tensor) {
      const auto owner = owner_of(tensor);
      if (!owner && !(quantized && is_run_time_extra(tensor))) return;
      scope_.claim(tensor);
      if (!weights_.owns(tensor)) return;
      const bool acts_at_run_time = std::ranges::any_of(
          vocabulary().input_scalings, [&](auto ending) { return tensor.name.ends_with(ending); });
      if (!owner || (is_stored_dense(*owner) && !acts_at_run_time)) {
        result_.dropped.push_back(&tensor);
      } else if (!refused_modules_.contains(std::string(module_of(*owner))) &&
                 !is_in_lost_shard(*owner)) {
        report(Code::orphan_scale, {tensor.file->path(), *owner},
               "{} belongs to a quantized weight, but {}", quote(tensor.name),
               weights_.find(*owner) ? quote(*owner) + " does not use it; was it converted before?"
                                     : "there is none; is a shard missing?");
      }
    });
  }

  bool is_stored_dense(const std::string& weight) const {
    const StoredTensor* stored = about_.partly_dense ? weights_.find(weight) : nullptr;
    return about_.stored_dense || (stored && is_dense_float(stored->dtype));
  }

  /// Whether the weight's codes are in a shard that is known but not at hand.
  bool is_in_lost_shard(const std::string& weight) const {
    const auto is_lost = [&](std::string_view stem, const Names& endings) {
      return std::ranges::any_of(endings, [&](auto ending) {
        return weights_.unavailable.contains(std::string(stem).append(ending));
      });
    };
    return weights_.unavailable.contains(weight) || is_lost(weight, vocabulary().code_suffixes) ||
           is_lost(module_of(weight), vocabulary().codes);
  }

  void check_config() {
    const bool stated = about_.declared || about_.config.model.has("quantization_config");
    if (!stated || found_quantized_ || about_.stored_dense) return;
    if (!scope_.options.detect) {
      report(Code::unsupported, about_.location(),
             "the config declares quantization, but --no-detect would leave every weight as it is "
             "stored; pass --config none if that is meant");
    } else if (weights_.extent == WeightSet::Extent::whole) {
      report(Code::stale_config, about_.location(),
             "a quantization_config describes the model, but no weight is quantized, so loaders "
             "fail or quantize it again; remove the key");
    }
  }

  void put_in_order() {
    std::unordered_map<const Input*, size_t> shard_number;
    for (const Shard& shard : weights_.shards)
      shard_number.emplace(shard.file.get(), shard_number.size());
    // Within a shard, stored tensors lie in memory in the order of their offsets.
    std::vector<std::tuple<size_t, const StoredTensor*, OutputTensor*>> order;
    order.reserve(result_.tensors.size());
    for (OutputTensor& tensor : result_.tensors) {
      const StoredTensor& codes = tensor.first_codes();
      order.emplace_back(shard_number[codes.file], &codes, &tensor);
    }
    if (std::ranges::is_sorted(order)) return;
    std::ranges::sort(order);
    std::vector<OutputTensor> sorted;
    sorted.reserve(order.size());
    for (const auto& entry : order) sorted.push_back(std::move(*std::get<2>(entry)));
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
    std::string_view reason;
    for (const Family* family : decoders_) {
      if (reason.empty() && family->why_foreign) reason = family->why_foreign(about_);
    }
    if (reason.empty() && result_.quantized &&
        about_.has_model_type(
            {"llama4", "llama4_text", "qwen3_vl_moe", "qwen3_vl_moe_text", "gpt_oss"}) &&
        std::ranges::any_of(result_.tensors, is_numbered_expert, &OutputTensor::name))
      reason = "the experts are stored one by one, and the dense model wants them fused";
    if (reason.empty()) return;
    report(Code::foreign_names, about_.location(),
           "the result would not load as a {} model: {}; --allow foreign-names decodes it all the "
           "same",
           quote(about_.model_type), reason);
  }

  const WeightSet& weights_;
  const Description& about_;
  Scope scope_;
  Recognition result_;
  bool found_quantized_ = false;
  std::vector<const Family*> decoders_;  // The families that have decoded a weight of the set.
  std::unordered_set<std::string> refused_modules_;
};

}  // namespace

u64 RefusedWeight::stored_bytes() const {
  u64 bytes = 0;
  for (const StoredTensor* part : parts) bytes += part->bytes;
  return bytes;
}

Recognition recognize(const Description& about, const FormatOptions& options) {
  return Recognizer(about, options).run();
}

}  // namespace unquant
