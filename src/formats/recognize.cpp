#include "formats/recognize.h"

#include <algorithm>
#include <array>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "core/buffer.h"
#include "core/interrupt.h"
#include "formats/families.h"
#include "formats/leftovers.h"

namespace unquant {
namespace {

using Family = void (*)(Module&);

// The order matters where two could claim one tensor: NVFP4's block scales look like FP8 weights,
// and AWQ has GPTQ's names.
constexpr std::array<Family, 12> families{
    recognize_unsupported, recognize_bitsandbytes,
    recognize_exl2,        recognize_awq,
    recognize_gptq,        recognize_mlx,
    recognize_nvfp4,       recognize_gpt_oss,
    recognize_mxfp4,       recognize_compressed_integers,
    recognize_scaled_fp8,  recognize_unknown_packing,
};

class Recognizer {
 public:
  Recognizer(const WeightSet& weights, const Description& description, const FormatOptions& options)
      : weights_(weights),
        about_(description),
        scope_{weights, description, options, std::vector<bool>(weights.tensors.size())} {}

  Recognition run() {
    result_.tensors.reserve(weights_.own_count);
    prefer_huge_pages(result_.tensors.data(), weights_.own_count * sizeof(DenseTensor));
    if (const std::string reason = unsupported_config(about_); !reason.empty()) {
      report(Code::unsupported, config_location(),
             "{} is not supported, so the weights cannot be decoded", reason);
    } else {
      recognize_weights();
    }
    for_unclaimed([&](const StoredTensor& tensor) {
      if (weights_.owns(tensor))
        result_.tensors.push_back({tensor.name, tensor.shape, plain_recipe(tensor)});
    });
    put_in_order();
    check_names();
    return std::move(result_);
  }

 private:
  void recognize_weights() {
    if (!scope_.options.pairs.empty()) apply(recognize_paired_fp8);
    if (scope_.options.detect) {
      for (const Family family : families) apply(family);
      settle_leftovers();
    }
    const size_t first_plain = result_.tensors.size();
    const bool others_scaled = found_quantized_;
    apply(recognize_plain_fp8);
    check_unscaled(std::span(result_.tensors).subspan(first_plain), others_scaled);
    check_config();
  }

  void for_unclaimed(const auto& visit) {
    for (size_t i = 0; i < weights_.tensors.size(); ++i) {
      if (!scope_.claimed[i]) visit(*weights_.tensors[i]);
    }
  }

  Location config_location() const {
    const auto& files = about_.config.files;
    if (!files.empty()) return {files.front().string()};
    return {weights_.shards.empty() ? "" : weights_.shards.front().file->path()};
  }

  template <class... Args>
  void report(Code code, Location location, fmt::format_string<Args...> message, Args&&... args) {
    result_.findings.push_back(
        make_finding(code, std::move(location), message, std::forward<Args>(args)...));
  }

  void apply(Family family) {
    Draft draft;
    for (size_t i = 0; i < weights_.tensors.size(); ++i) {
      if (scope_.claimed[i]) continue;
      Module module(scope_, i, draft);
      try {
        family(module);
        if (!module.begun()) continue;
        accept(module.codes, draft);
      } catch (const Error& error) {
        if (info(error.finding().code).topic == Topic::environment) throw;
        refuse(module, error.finding());
      }
      draft = {};
    }
  }

  void accept(const StoredTensor& codes, Draft& draft) {
    check_interrupt();
    if (!weights_.is_of_model(codes)) return;
    found_quantized_ = result_.quantized = true;
    result_.prefers_f16 |= draft.dense.recipe.prefers_f16;
    if (!weights_.owns(codes)) return;
    result_.tensors.push_back(std::move(draft.dense));
    std::ranges::move(draft.companions, std::back_inserter(result_.tensors));
    std::ranges::copy(draft.dropped, std::back_inserter(result_.dropped));
  }

  void refuse(Module& module, Finding finding) {
    if (!module.begun()) module.begin(module.codes.name);
    found_quantized_ |= weights_.is_of_model(module.codes);
    refused_modules_.emplace(module_of(module.dense.name));
    if (!weights_.owns(module.codes)) return;
    finding.location.tensor = module.dense.name;
    result_.findings.push_back(std::move(finding));
    result_.refused.push_back({module.dense.name, {}, {}});
    result_.refused.back().recipe.parts = std::move(module.dense.recipe.parts);
  }

  void settle_leftovers() {
    const bool quantized =
        found_quantized_ || about_.declared || about_.comfy ||
        std::ranges::any_of(weights_.tensors, [](const auto* t) { return is_fp8(t->dtype); });
    for_unclaimed([&](const StoredTensor& tensor) {
      const auto owner = owner_of_part(tensor, weights_, about_);
      if (!owner && !(quantized && is_run_time_extra(tensor, weights_, about_))) return;
      scope_.claim(tensor);
      if (!weights_.owns(tensor)) return;
      const bool acts_at_run_time = ends_with_any(tensor.name, {".pre_quant_scale", ".scales"});
      if (!owner || (is_stored_dense(*owner) && !acts_at_run_time)) {
        result_.dropped.push_back(&tensor);
      } else if (!refused_modules_.contains(std::string(module_of(*owner))) &&
                 !owned_elsewhere(*owner)) {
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
  bool owned_elsewhere(const std::string& weight) const {
    const std::string module(module_of(weight));
    return std::ranges::any_of(
        std::array{weight, weight + "_packed", weight + "_blocks", weight + ".blocks",
                   module + "qweight", module + "q_weight"},
        [&](const std::string& name) { return weights_.unavailable.contains(name); });
  }

  void check_unscaled(std::span<const DenseTensor> plain, bool others_scaled) {
    if (plain.empty()) return;
    std::multimap<std::string_view, const StoredTensor*> suspects;
    for_unclaimed([&](const StoredTensor& tensor) {
      if (contains(lowercase(last_component(tensor.name)), "scale"))
        suspects.emplace(module_of(tensor.name), &tensor);
    });

    for (const DenseTensor& tensor : plain) {
      if (tensor.shape.size() < 2) continue;
      const std::string reason =
          about_.comfy ? "" : why_scale_expected(tensor, suspects, others_scaled);
      if (reason.empty()) {
        report(Code::unscaled_fp8, tensor.location(),
               "{} is FP8 with no scale, so its values are taken as they are", quote(tensor.name));
      } else {
        report(Code::missing_scale, tensor.location(),
               "{} is FP8 with no scale, but {}; --allow missing-scale casts it as it is",
               quote(tensor.name), reason);
      }
    }
  }

  std::string why_scale_expected(
      const DenseTensor& weight,
      const std::multimap<std::string_view, const StoredTensor*>& suspects,
      bool others_scaled) const {
    // Beside `a.b.weight` are `a.b.*` and `a.b.weight.*`.
    for (const std::string& module : {std::string(module_of(weight.name)), weight.name + "."}) {
      const auto [first, last] = suspects.equal_range(module);
      for (auto suspect = first; suspect != last; ++suspect) {
        if (!could_be_scale(*suspect->second, weight.shape)) continue;
        return fmt::format("{} looks like one: pair them with --scale '{}={}'",
                           quote(suspect->second->name), weight.name, suspect->second->name);
      }
    }
    if (about_.declared)
      return "the config declares quantization: is a shard missing? (see --scales-from)";
    return others_scaled ? "other weights have one: is a shard missing? (see --scales-from)" : "";
  }

  /// One value, one for each row, or a grid no finer than the weight.
  static bool could_be_scale(const StoredTensor& tensor, const Shape& weight) {
    if (tensor.elements() == 1 || tensor.shape == Shape{weight.front()}) return true;
    return tensor.rank() == weight.size() && tensor.elements() < element_count(weight) &&
           std::ranges::equal(tensor.shape, weight, std::less_equal<>());
  }

  void check_config() {
    const Config& config = about_.config;
    const bool stated = about_.declared || config.model.has("quantization_config");
    const bool complete = weights_.extent == WeightSet::Extent::whole;
    if (!stated || found_quantized_ || about_.stored_dense) return;
    if (!scope_.options.detect) {
      report(Code::unsupported, config_location(),
             "the config declares quantization, but --no-detect would leave every weight as it is "
             "stored; pass --config none if that is meant");
    }
    if (!scope_.options.detect || !complete) return;
    report(Code::stale_config, config_location(),
           "a quantization_config describes the model, but no weight is quantized, so loaders fail "
           "or quantize it again; remove the key");
  }

  void put_in_order() {
    std::unordered_map<const Input*, size_t> shard_number;
    for (const Shard& shard : weights_.shards)
      shard_number.emplace(shard.file.get(), shard_number.size());
    // Within a shard, stored tensors lie in memory in the order of their offsets.
    std::vector<std::tuple<size_t, const StoredTensor*, DenseTensor*>> order;
    order.reserve(result_.tensors.size());
    for (DenseTensor& tensor : result_.tensors) {
      const StoredTensor& codes = tensor.recipe.codes();
      order.emplace_back(shard_number[codes.file], &codes, &tensor);
    }
    if (std::ranges::is_sorted(order)) return;
    std::ranges::sort(order);
    std::vector<DenseTensor> sorted;
    sorted.reserve(order.size());
    for (const auto& entry : order) sorted.push_back(std::move(*std::get<2>(entry)));
    result_.tensors = std::move(sorted);
  }

  void check_names() {
    std::unordered_map<std::string_view, const StoredTensor*> renamed;
    std::string_view foreign;
    for (const DenseTensor& tensor : result_.tensors) {
      if (foreign.empty() && result_.quantized)
        foreign = why_foreign(tensor.name, tensor.recipe.format, about_);
      const StoredTensor& codes = tensor.recipe.codes();
      if (tensor.name == codes.name) continue;
      const auto [earlier, is_new] = renamed.emplace(tensor.name, &codes);
      const StoredTensor* other = is_new ? weights_.find(tensor.name) : earlier->second;
      if ((other && weights_.is_of_model(*other)) || tensor.name == "__metadata__") {
        report(Code::name_clash, tensor.location(),
               "both {} and {} would become {}; remove the stale one", quote(codes.name),
               quote(other ? other->name : tensor.name), quote(tensor.name));
      }
    }
    if (foreign.empty()) return;
    report(Code::foreign_names, config_location(),
           "the result would not load as a {} model: {}; --allow foreign-names decodes it all the "
           "same",
           quote(about_.model_type), foreign);
  }

  const WeightSet& weights_;
  const Description& about_;
  Scope scope_;
  Recognition result_;
  bool found_quantized_ = false;
  std::unordered_set<std::string> refused_modules_;
};

}  // namespace

Recognition recognize(const WeightSet& weights, const Description& description,
                      const FormatOptions& options) {
  return Recognizer(weights, description, options).run();
}

}  // namespace unquant
