#include "adapter/placement.h"

#include <algorithm>

#include "adapter/image_lora.h"
#include "architecture/names.h"
#include "base/threads.h"

namespace unquant {
namespace {

struct FactorPair {
  const StoredTensor& a;
  const StoredTensor& b;
  bool is_embedding;

  /// The shape of B·A, which for a convolution has A's kernel axes.
  Shape product_shape() const {
    Shape shape = a.shape;
    shape.front() = b.shape.front();
    return shape;
  }
};

FactorPair pair_of(const LoraModule& module) {
  for (const StoredTensor* part : {module.a, module.b, module.embedding_a, module.embedding_b,
                                   module.magnitude, module.bias}) {
    if (part && !is_dense_float(part->dtype))
      refuse_tensor(*part, "is {}, not a dense float", dtype_name(part->dtype));
  }
  const bool is_embedding = module.embedding_a || module.embedding_b;
  const StoredTensor* a = is_embedding ? module.embedding_a : module.a;
  const StoredTensor* b = is_embedding ? module.embedding_b : module.b;
  if (is_embedding && (module.a || module.b))
    refuse_tensor(*(module.a ? module.a : module.b), "is for a module that is also an embedding");
  if (!a && !b)
    refuse_tensor(*(module.bias    ? module.bias
                    : module.alpha ? module.alpha
                                   : module.magnitude),
                  "has no lora_A and lora_B");
  if (!a || !b)
    refuse_tensor(*(a ? a : b), "is half of a pair, whose {} is missing", a ? 'B' : 'A');
  if (a->rank() < 2 || b->rank() < 2 || a->elements() == 0 || b->elements() == 0 ||
      b->elements() != b->shape[0] * b->shape[1] || a->shape[0] != b->shape[1]) {
    refuse_tensor(*a, "is {} and {} is {}, which are not the two factors of a product",
                  shape_text(a->shape), quote(b->name), shape_text(b->shape));
  }
  return {*a, *b, is_embedding};
}

void check_rank(const FactorPair& pair, u64 rank, u64 experts) {
  const u64 stored = pair.a.shape[0];
  if (stored % experts == 0 && stored / experts == rank) return;
  refuse_tensor(pair.a, "has rank {}, but {} says {}{}; do the two files belong together?", stored,
                adapter_config_name, rank,
                experts == 1 ? "" : fmt::format(" for each of {} experts", experts));
}

void check_floats(const BaseTensor& target, const StoredTensor& factor) {
  if (holds_floats(*target.tensor)) return;
  refuse_tensor(factor, "cannot be added to {}, which is {}", quote(target.name),
                dtype_name(target.tensor->stored_dtype()));
}

[[noreturn]] void refuse_shape(const FactorPair& pair, const BaseTensor& target,
                               bool transposed = false) {
  Shape shape = pair.product_shape();
  if (transposed) std::swap(shape[0], shape[1]);
  refuse_tensor(pair.a, "and {} make {}{}, but {} is {}; was the adapter trained on this base?",
                quote(pair.b.name), shape_text(shape), transposed ? ", transposed" : "",
                quote(target.name), shape_text(target.tensor->shape));
}

constexpr std::pair<std::string_view, std::string_view> expert_projections[]{
    {"gate_proj", "w1"}, {"down_proj", "w2"}, {"up_proj", "w3"}};

/// One parameter of a module of experts: a stack of matrices, however the base stores it.
struct ExpertStack {
  FactorPair pair;
  std::vector<BaseTensor*> parts;  ///< The tensors whose rows, in order, form the stack.
  Shape shape{};                   ///< Experts, rows, columns.
  AdapterSettings::Layer layer{};
  std::optional<bool> grouped{};
  bool fits_plain = false;
  bool fits_transposed = false;
};

class Placer {
 public:
  Placer(const Adapter& adapter, BaseNames& base)
      : settings_(adapter.settings), strength_(adapter.strength), base_(base) {}

  void place(const std::string& name, const LoraModule& module) {
    const FactorPair pair = pair_of(module);
    if (module.layer) return place_image_layer(name, module, pair);
    const std::optional<std::string> parameter = expert_parameter(name);
    if (settings_.use_dora && (parameter || pair.is_embedding)) {
      refuse_tensor(pair.a, "is for {}, where use_dora cannot be merged",
                    parameter ? "experts" : "an embedding");
    }
    if (settings_.use_dora && !module.magnitude)
      refuse_tensor(pair.a, "has no lora_magnitude_vector beside it, which use_dora needs");
    if (!settings_.use_dora && module.magnitude)
      refuse_tensor(*module.magnitude, "is DoRA's, but use_dora is not set");
    if (!parameter) {
      if (!place_rearranged(name, module, pair) && !place_one_expert(name, module, pair))
        place_layer(name, module, pair);
      return;
    }
    if (module.bias) refuse_tensor(*module.bias, "has no bias to join");
    measure_experts(*parameter, pair);
  }

  /// Call it after all modules, since a square stack takes its orientation from the others.
  std::vector<PlacedUpdate> finish(Findings& findings) {
    bool any_plain = false;
    bool any_transposed = false;
    for (const ExpertStack& stack : stacks_) {
      any_plain |= !stack.fits_transposed;
      any_transposed |= !stack.fits_plain;
    }
    settle_unstated_orders(findings);
    for (const ExpertStack& stack : stacks_) {
      reporting_faults(findings, [&] {
        if (stack.fits_plain != stack.fits_transposed)
          return place_experts(stack, stack.fits_transposed);
        if (any_plain != any_transposed) return place_experts(stack, any_transposed);
        if (!any_plain && has_alternating_experts(*stack.parts.front()))
          return place_experts(stack, true);
        refuse_tensor(stack.pair.a,
                      "is for square experts, and no file says whether they are stored transposed; "
                      "merge this adapter in peft");
      });
    }
    return std::move(placed_);
  }

 private:
  static const Description& about(const BaseTensor& target) { return *target.set->description; }

  /// Whether gate and up alternate, as in gpt-oss, whose stacks are known to be transposed.
  static bool has_alternating_experts(const BaseTensor& target) {
    const ExpertLayout* layout = about(target).expert_layout();
    return layout && layout->alternating;
  }

  /// Gives stacks with no stated order of B's columns the order in which Unsloth loads its older
  /// adapters (unsloth-zoo, temporary_patches/moe_utils.py).
  void settle_unstated_orders(Findings& findings) {
    const StoredTensor* assumed = nullptr;
    for (ExpertStack& stack : stacks_) {
      if (stack.grouped) continue;
      stack.grouped = about(*stack.parts.front()).has(&Architecture::unsloth_groups_experts);
      if (*stack.grouped) assumed = &stack.pair.b;
    }
    if (!assumed) return;
    findings.add(make_finding(Code::unstated_layout, {assumed->file->path()},
                              "Unsloth saved it without a lora_B_layout, so its experts are merged "
                              "as 'grouped_by_expert', as Unsloth loads them"),
                 Severity::note);
  }

  /// peft saves only the last layer's fan_in_fan_out, so that is the last resort.
  bool is_conv1d(const std::string& module, const BaseTensor& target) const {
    if (const WantedTensor* wanted = target.wanted();
        wanted && wanted->role != WantedTensor::Role::other)
      return wanted->role == WantedTensor::Role::conv1d;
    return about(target).has(&Architecture::has_conv1d) ? is_conv1d_name(module)
                                                        : settings_.fan_in_fan_out;
  }

  void claim(const BaseTensor& target, const FactorPair& pair) {
    if (const auto [other, is_new] = taken_.emplace(&target, &pair.a); !is_new)
      refuse_tensor(pair.a, "and {} are both for {}", quote(other->second->name),
                    quote(target.name));
  }

  void place_layer(const std::string& name, const LoraModule& module, const FactorPair& pair) {
    const std::string weight = name + ".weight";
    BaseTensor* found = base_.find(weight, pair.a);
    if (!found) found = find_under_other_name(name, pair.a);
    const auto layer = settings_.layer(settings_.targets(weight) ? weight : name);
    place_pair(name, module, pair, found ? *found : base_.require(weight, pair.a), layer);
    if (module.bias)
      place_bias(base_.require(name + ".bias", *module.bias), *module.bias, layer.scale);
  }

  void place_image_layer(const std::string& name, const LoraModule& module,
                         const FactorPair& pair) {
    if (!image_layers_) image_layers_.emplace(base_);
    place_pair(name, module, pair, image_layers_->require(name, "weight", pair.a), *module.layer);
    if (module.bias)
      place_bias(image_layers_->require(name, "bias", *module.bias), *module.bias,
                 module.layer->scale);
  }

  void place_pair(const std::string& name, const LoraModule& module, const FactorPair& pair,
                  BaseTensor& target, AdapterSettings::Layer layer) {
    claim(target, pair);
    const auto [rank, scale] = layer;
    check_rank(pair, rank, 1);

    Shape shape = pair.product_shape();
    const bool transposed = shape.size() == 2 && (pair.is_embedding || is_conv1d(name, target));
    if (transposed) std::swap(shape[0], shape[1]);
    if (target.tensor) check_floats(target, pair.a);
    if (target.tensor && target.tensor->shape != shape) refuse_shape(pair, target, transposed);
    const u64 features = pair.b.shape[0];
    for (const StoredTensor* vector : {module.magnitude, module.bias}) {
      if (vector && vector->elements() != features) {
        refuse_tensor(*vector, "is {}, but the layer has {}", shape_text(vector->shape),
                      count_of(features, "output"));
      }
    }
    const u64 columns = transposed ? features : pair.a.elements() / rank;
    add(target, {&pair.a, &pair.b, rank, 1, shape[0], columns, transposed, module.magnitude},
        scale);
  }

  /// Places a layer whose rows the loader cuts from a stored tensor, or joins from several. Returns
  /// false if the module is no such layer.
  bool place_rearranged(const std::string& name, const LoraModule& module, const FactorPair& pair) {
    using enum ConversionStep::Action;
    const auto made = base_.find_rearranged(name + ".weight");
    if (!made || made->converter->steps.size() != 1) return false;
    const auto [action, axis, other_axis] = made->converter->steps.front();
    if (axis != 0 || (action != cut && action != join) || module.bias || module.magnitude ||
        pair.is_embedding || !std::ranges::all_of(made->sources, &BaseTensor::tensor))
      return false;
    const auto [rank, scale] = settings_.layer(name);
    check_rank(pair, rank, 1);

    // The rows of the product follow `before` others, and there are `total` with those of the rest.
    const Shape shape = pair.product_shape();
    u64 before = 0;
    u64 total = 0;
    for (const WantedTensor* part : made->schema->targets_of(*made->sources.front()->place)) {
      if (!part->shape || part->shape->empty() || !part->shape->front().length) return false;
      if (part == made->wanted) before = total;
      if (part == made->wanted && part->shape->front().length != shape.front())
        refuse_shape(pair, *made->sources.front());
      total += *part->shape->front().length;
    }
    const auto product = std::make_shared<const Product>(
        Product{&pair.a, &pair.b, rank, 1, shape.front(), pair.a.elements() / rank});
    u64 row = 0;
    for (BaseTensor* source : made->sources) {
      const Shape& stored = source->tensor->shape;
      check_floats(*source, pair.a);
      if (stored.size() != shape.size() ||
          !std::equal(shape.begin() + 1, shape.end(), stored.begin() + 1))
        refuse_shape(pair, *source);
      placed_.push_back({source,
                         {product, at_strength(scale), row,
                          action == cut ? std::optional(before) : std::nullopt}});
      row += stored.front();
    }
    if (row != total) refuse_shape(pair, *made->sources.front());
    return true;
  }

  /// The base's tensor for one expert's projection, under the other name that those go by.
  BaseTensor* find_under_other_name(const std::string& name, const StoredTensor& a) {
    for (const auto& [usual, numbered] : expert_projections) {
      for (const auto& [from, to] : {std::pair(usual, numbered), std::pair(numbered, usual)}) {
        if (last_component(name) == from && contains(name, ".experts."))
          return base_.find(fmt::format("{}{}.weight", module_of(name), to), a);
      }
    }
    return nullptr;
  }

  /// Some trainers make a linear layer of each expert's projections, where the base has one stack
  /// of them. Returns false if the module is no such layer.
  bool place_one_expert(const std::string& name, const LoraModule& module, const FactorPair& pair) {
    const std::string usual_name = with_usual_projection(name + ".weight");
    const auto expert = parse_expert_name(usual_name);
    if (!expert || !expert->projection || base_.find(name + ".weight", pair.a)) return false;
    const Projection projection = *expert->projection;
    const bool is_half = projection == Projection::gate || projection == Projection::up;
    BaseTensor* stack = base_.find(expert->stack(), pair.a);
    if (!stack) return false;
    if (module.bias || module.magnitude)
      refuse_tensor(pair.a, "is for one expert of a stack, where only a plain LoRA can be merged");
    const auto [rank, scale] = settings_.layer(name);
    check_rank(pair, rank, 1);
    if (!stack->tensor) {
      add(*stack, {&pair.a, &pair.b}, scale);
      return true;
    }

    check_floats(*stack, pair.a);
    const Shape& shape = stack->tensor->shape;
    const Shape product = pair.product_shape();
    const u64 outputs = product[0] * (is_half ? 2 : 1);
    const ExpertLayout* layout = about(*stack).expert_layout();
    const bool is_stack = shape.size() == 3 && product.size() == 2 && expert->expert < shape[0];
    const bool fits_plain = is_stack && shape[1] == outputs && shape[2] == product[1];
    const bool fits_transposed = is_stack && shape[1] == product[1] && shape[2] == outputs;
    if (!fits_plain && !fits_transposed) {
      refuse_tensor(pair.a, "and {} make {} for expert {}, but {} is {}", quote(pair.b.name),
                    shape_text(product), expert->expert, quote(stack->name), shape_text(shape));
    }
    if (fits_plain && fits_transposed && !layout && !stack->wanted())
      refuse_tensor(pair.a, "is for one expert of a square stack, whose layout is not known");
    if (is_half && has_alternating_experts(*stack))
      refuse_tensor(pair.a, "is for half of an expert whose gate and up rows take turns");
    const bool transposed = !fits_plain || (fits_transposed && layout && layout->transposed &&
                                            !layout->oriented_by_shape);
    const u64 offset = projection == Projection::up ? product[0] : 0;
    add(*stack,
        {.a = &pair.a,
         .b = &pair.b,
         .rank = rank,
         .rows = product[transposed ? 1 : 0],
         .columns = shape[2],
         .transposed = transposed,
         .first_column = transposed ? offset : 0},
        scale);
    placed_.back().update.at_row = expert->expert * shape[1] + (transposed ? 0 : offset);
    return true;
  }

  void place_bias(BaseTensor& target, const StoredTensor& bias, double scale) {
    if (target.tensor) check_floats(target, bias);
    if (target.tensor && target.tensor->shape != bias.shape) {
      refuse_tensor(bias, "is {}, but {} is {}", shape_text(bias.shape), quote(target.name),
                    shape_text(target.tensor->shape));
    }
    add(target, {.a = &bias, .columns = bias.elements()}, scale);
  }

  float at_strength(double scale) const { return static_cast<float>(scale * strength_); }

  void add(BaseTensor& target, Product product, double scale) {
    placed_.push_back(
        {&target, {std::make_shared<const Product>(std::move(product)), at_strength(scale)}});
  }

  /// peft wraps a module of experts once for each of its parameters that is a target, so that the
  /// factors of the first end up under `base_layer`.
  std::optional<std::string> expert_parameter(const std::string& name) const {
    const std::optional<std::string> wrapped = strip_suffix(name, ".base_layer");
    const std::string module = wrapped.value_or(name);
    if (last_component(module) != "experts") return std::nullopt;
    std::vector<std::string> targets{module + ".down_proj", module + ".gate_up_proj",
                                     module + ".up_proj"};
    std::erase_if(targets, [&](const std::string& target) { return !settings_.targets(target); });
    const size_t depth = wrapped ? 1 : 0;
    return depth < targets.size() ? std::optional(targets[depth]) : std::nullopt;
  }

  /// The tensors of experts that are stored one by one, in the order of the stack's rows.
  std::vector<BaseTensor*> find_single_experts(const std::string& parameter,
                                               const StoredTensor& a) {
    if (const auto made = base_.find_rearranged(parameter);
        made && made->converter->does(ConversionStep::Action::stack))
      return made->sources;
    const auto names = [&](u64 expert, std::string_view usual, std::string_view numbered) {
      const std::string module = fmt::format("{}{}.", module_of(parameter), expert);
      return std::pair(fmt::format("{}{}.weight", module, usual),
                       fmt::format("{}{}.weight", module, numbered));
    };
    const std::string_view own = last_component(parameter);
    const bool has_gate = own == "gate_up_proj";
    std::vector<BaseTensor*> parts;
    for (u64 expert = 0;; ++expert) {
      const auto [usual, numbered] = names(expert, has_gate ? "gate_proj" : own,
                                           own == "down_proj" ? "w2"
                                           : has_gate         ? "w1"
                                                              : "w3");
      BaseTensor* first = base_.find(usual, a);
      const bool is_usual = first != nullptr;
      if (!is_usual) first = base_.find(numbered, a);
      if (!first) return parts;
      parts.push_back(first);
      const auto up = names(expert, "up_proj", "w3");
      if (has_gate) parts.push_back(&base_.require(is_usual ? up.first : up.second, a));
    }
  }

  void measure_experts(const std::string& parameter, const FactorPair& pair) {
    ExpertStack stack{pair, {}};
    if (!base_.find(parameter, pair.a)) stack.parts = find_single_experts(parameter, pair.a);
    const bool is_fused = stack.parts.empty();
    if (is_fused) stack.parts = {&base_.require(parameter, pair.a)};
    const BaseTensor& first = *stack.parts.front();
    claim(first, pair);
    if (std::ranges::none_of(stack.parts, &BaseTensor::tensor)) return;

    for (const BaseTensor* part : stack.parts) {
      if (!part->tensor)
        refuse_tensor(pair.a, "is also for {}, which cannot be decoded", quote(part->name));
      check_floats(*part, pair.a);
      const Shape& shape = part->tensor->shape;
      if (shape.size() != (is_fused ? 3 : 2) || shape != first.tensor->shape ||
          element_count(shape) == 0) {
        refuse_tensor(pair.a, "is for a stack of equal matrices, but {} is {}", quote(part->name),
                      shape_text(shape));
      }
    }
    stack.shape = first.tensor->shape;
    if (!is_fused) {
      const u64 each = last_component(parameter) == "gate_up_proj" ? 2 : 1;
      stack.shape = {stack.parts.size() / each, stack.shape[0] * each, stack.shape[1]};
    }
    stack.layer = settings_.layer(parameter);
    stack.grouped = settings_.is_grouped_by_expert(parameter);
    check_rank(pair, stack.layer.rank, stack.shape[0]);
    const Shape product = pair.product_shape();
    stack.fits_plain = product == Shape{stack.shape[1], stack.shape[2]};
    stack.fits_transposed = product == Shape{stack.shape[2], stack.shape[1]};
    if (!stack.fits_plain && !stack.fits_transposed) {
      refuse_tensor(pair.a, "and {} make {} for each expert, but {} is {}", quote(pair.b.name),
                    shape_text(product), quote(parameter), shape_text(stack.shape));
    }
    stacks_.push_back(std::move(stack));
  }

  void place_experts(const ExpertStack& stack, bool transposed) {
    const Shape& shape = stack.shape;
    const auto product = std::make_shared<const Product>(
        Product{&stack.pair.a, &stack.pair.b, stack.layer.rank, shape[0], shape[1], shape[2],
                transposed, nullptr, *stack.grouped});
    const u64 rows_each = shape[0] * shape[1] / stack.parts.size();
    for (size_t i = 0; i < stack.parts.size(); ++i)
      placed_.push_back({stack.parts[i], {product, at_strength(stack.layer.scale), i * rows_each}});
  }

  const AdapterSettings& settings_;
  double strength_;
  BaseNames& base_;
  std::optional<ImageLayers> image_layers_;
  std::vector<PlacedUpdate> placed_;
  std::vector<ExpertStack> stacks_;
  std::unordered_map<const BaseTensor*, const StoredTensor*> taken_;  // The A for each target.
};

}  // namespace

std::vector<PlacedUpdate> place_modules(const Adapter& adapter, BaseNames& base,
                                        Findings& findings) {
  Placer placer(adapter, base);
  for (const auto& entry : adapter.modules) {
    check_interrupt();
    reporting_faults(findings, [&] { placer.place(entry.first, entry.second); });
  }
  return placer.finish(findings);
}

}  // namespace unquant
