#include "architecture/rearranging.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>
#include "tensor/constant.h"

namespace unquant {
namespace {

/// Each expert or head takes a copy of a recipe, which is more memory than a file needs to claim
/// one.
constexpr u64 most_pieces = 1'000'000;

template <class... Args>
[[noreturn]] void refuse_stored(Code code, const OutputTensor& tensor,
                                fmt::format_string<Args...> reason, Args&&... args) {
  fail(code, {tensor.location().file}, "{}, {}: {}", quote(tensor.name),
       tensor.first_codes().type_text(), fmt::format(reason, std::forward<Args>(args)...));
}

/// What every edit needs: values that the kernels can write, in the shape that is stored.
void require_rank(const OutputTensor& tensor, size_t rank) {
  const DType type = tensor.stored_dtype();
  const StoredTensor& codes = tensor.first_codes();
  if (!tensor.quantized() && (!is_dense_float(type) || type == DType::F64))
    refuse_stored(Code::bad_layout, tensor,
                  "the architecture needs F32, F16, BF16 or quantized values here");
  const bool is_reshaped =
      (codes.blocks || !tensor.quantized()) && tensor.shape != codes.value_shape();
  if (tensor.shape.size() != rank || tensor.units() == 0 || is_reshaped)
    refuse_stored(Code::bad_layout, tensor, "the architecture needs a tensor of rank {} here",
                  rank);
}

OutputTensor less_one(OutputTensor tensor) {
  static const Constant one(1);
  static const Constant minus_one(-1);
  require_rank(tensor, 1);
  Recipe& recipe = tensor.segments.front().recipe;
  if (!recipe.has(Role::scale)) recipe.add_vector(Role::scale, one.tensor());
  recipe.add_vector(Role::bias, minus_one.tensor());
  return tensor;
}

/// The first half of each head is its even stored rows, and the second half its odd ones. So the
/// stored rows are read as two matrices with twice the pitch, which take turns.
OutputTensor unpair_rows(OutputTensor tensor, bool bias, u64 heads) {
  require_rank(tensor, bias ? 1 : 2);
  const u64 rows = tensor.shape.front();
  if (heads == 0 || rows % heads != 0 || rows / heads % 2 != 0) {
    refuse_stored(Code::bad_layout, tensor, "its rows do not make {} of an even size",
                  heads == 0 ? "a stated number of heads" : count_of(heads, "head"));
  }
  const u64 half = tensor.units() / 2;
  Recipe& recipe = tensor.segments.front().recipe;
  recipe.columns = tensor.units() / rows;
  recipe.matrices = 2;
  recipe.rows = rows / 2;
  recipe.matrix_pitch = recipe.codes().bytes / rows;
  recipe.pitch = 2 * recipe.matrix_pitch;
  if (recipe.quantized() && recipe.columns % recipe.coding.block_values != 0)
    refuse_stored(Code::bad_layout, tensor, "a bias cannot be in blocks");
  return interleave({slice_of(tensor, 0, {half}), slice_of(tensor, half, {half})}, half / heads,
                    tensor.name, tensor.shape);
}

OutputTensor with_axes_swapped(const OutputTensor& stack, bool bias) {
  require_rank(stack, bias ? 2 : 3);
  return bias ? stack : transpose(stack);
}

}  // namespace

void Joiner::add(OutputTensor part, const Place& place) {
  Layer& layer = wholes_[place.name][place.expert];
  layer.join = place.join;
  layer.halves[place.half] = std::move(part);
}

OutputTensor Joiner::take(const std::string& name) {
  auto experts = std::move(wholes_.extract(name).mapped());
  std::vector<OutputTensor> layers;
  layers.reserve(experts.size());
  for (auto& [expert, layer] : experts) layers.push_back(joined(std::move(layer)));
  Shape shape = layers.front().shape;
  if (experts.begin()->first) shape.insert(shape.begin(), layers.size());
  return concatenate(std::move(layers), name, std::move(shape));
}

OutputTensor Joiner::joined(Layer layer) {
  if (layer.join == Join::none) return std::move(*layer.halves[0]);
  std::vector<OutputTensor> halves{std::move(*layer.halves[0]), std::move(*layer.halves[1])};
  Shape shape = halves[0].shape;
  if (layer.join == Join::rows) {
    shape.front() *= 2;
    return concatenate(std::move(halves), {}, std::move(shape));
  }
  if (layer.join != Join::heads) {
    const u64 run = layer.join == Join::columns ? shape.back() : 1;
    shape.back() *= 2;
    return interleave(std::move(halves), run, {}, std::move(shape));
  }
  std::vector<OutputTensor> pieces;
  for (u64 head = 0; head < shape[0]; ++head) {
    for (const OutputTensor& half : halves)
      pieces.push_back(slice_of(half, head * half.shape[1] * shape[2], {half.shape[1], shape[2]}));
  }
  return concatenate(std::move(pieces), {}, {shape[0] * (shape[1] + halves[1].shape[1]), shape[2]});
}

std::optional<RuleMatch> match_rule(const Rules& rules, std::string_view name,
                                    std::string_view prefix) {
  const bool bias = name.ends_with(".bias");
  const auto stored = strip_suffix(name, bias ? ".bias" : ".weight");
  const auto rule = std::find_if(rules.rbegin(), rules.rend(),
                                 [&](const Rule& each) { return stored == each.stored; });
  if (rule == rules.rend() || (bias && rule->edit == Rule::Edit::parameter)) return std::nullopt;
  const auto other = std::ranges::find_if(rules, [&](const Rule& each) {
    return each.original == rule->original && each.stored != rule->stored;
  });
  return RuleMatch{&*rule, std::string(prefix).append(rule->original), bias,
                   other == rules.end() ? nullptr : &*other};
}

void Rearranger::add(const OutputTensor& tensor, const RuleMatch& match) {
  try {
    apply(tensor, match);
  } catch (const Error& error) {
    faults.push_back({error.finding(), &tensor.first_codes(), {}});
    tensors.push_back(tensor);
  }
}

void Rearranger::apply(const OutputTensor& tensor, const RuleMatch& match) {
  using enum Rule::Edit;
  using Join = Joiner::Join;
  const auto& [rule, module, bias, other_half] = match;
  const std::string name = module + (bias ? ".bias" : ".weight");
  const std::string stack_name = module + (bias ? "_bias" : "");
  const auto keep = [&](OutputTensor kept, const std::string& as) {
    tensors.emplace_back(std::move(kept)).name = as;
  };
  switch (rule->edit) {
    case none: return keep(tensor, name);
    case drop: return dropped.push_back(&tensor.first_codes());
    case parameter: return keep(tensor, module);
    case norm_plus_one: return keep(bias ? tensor : less_one(tensor), name);
    case query_pairs:
    case key_pairs: return keep(unpair_rows(tensor, bias, count_heads_(rule->edit)), name);
    case each_expert: return add_each_expert(tensor, {name}, bias);
    case each_gate_and_up:
      return add_each_expert(tensor, {name, std::string(name).replace(name.rfind("gate"), 4, "up")},
                             bias);
    case transposed_stack: return keep(with_axes_swapped(tensor, bias), stack_name);
    case even_columns:
    case odd_columns:
      return add_half(tensor, match, with_axes_swapped(tensor, bias),
                      {stack_name, Join::alternate_columns, rule->edit == odd_columns});
    case head_keys:
      return add_half(tensor, match, with_axes_swapped(tensor, false), {name, Join::heads, 0});
    case head_values:
      require_rank(tensor, 3);
      return add_half(tensor, match, tensor, {name, Join::heads, 1});
  }
}

/// Each expert's rows are divided equally among `patterns`.
void Rearranger::add_each_expert(const OutputTensor& stack,
                                 const std::vector<std::string>& patterns, bool bias) {
  require_rank(stack, bias ? 2 : 3);
  const u64 experts = stack.shape.front();
  count_pieces(stack, experts * patterns.size());
  Shape shape(stack.shape.begin() + 1, stack.shape.end());
  if (shape.front() % patterns.size() != 0)
    refuse_stored(Code::bad_layout, stack, "its rows do not make two equal halves");
  shape.front() /= patterns.size();
  for (u64 expert = 0, first = 0; expert < experts; ++expert) {
    for (std::string name : patterns) {
      name.replace(name.rfind('*'), 1, std::to_string(expert));
      tensors.emplace_back(slice_of(stack, first, shape)).name = std::move(name);
      first += element_count(shape);
    }
  }
}

void Rearranger::add_half(const OutputTensor& stored, const RuleMatch& match, OutputTensor half,
                          const Joiner::Place& place) {
  if (place.join == Joiner::Join::heads) count_pieces(stored, half.shape[0]);
  const auto waiting = waiting_.extract(place.name);
  if (!waiting) {
    std::string other = stored.name;
    other.replace(other.rfind(match.rule->stored), match.rule->stored.size(),
                  match.other_half->stored);
    waiting_.emplace(place.name, Half{stored, std::move(half), place, std::move(other)});
    return;
  }

  const Half& other = waiting.mapped();
  Shape fitting = other.tensor.shape;
  if (place.join == Joiner::Join::heads) fitting[1] = half.shape[1];
  if (other.place.half == place.half || half.shape != fitting) {
    tensors.push_back(other.stored);
    refuse_stored(Code::bad_layout, stored, "it does not go with {}, {}, to make {}",
                  quote(other.stored.name), other.stored.first_codes().type_text(),
                  quote(place.name));
  }
  Joiner joiner;
  joiner.add(other.tensor, other.place);
  joiner.add(std::move(half), place);
  tensors.push_back(joiner.take(place.name));
}

void Rearranger::count_pieces(const OutputTensor& stack, u64 count) {
  if (count > most_pieces - pieces_)
    refuse_stored(Code::limit_exceeded, stack, "its matrices would pass the limit of {} tensors",
                  with_commas(most_pieces));
  pieces_ += count;
}

void Rearranger::finish() {
  for (auto& [name, half] : std::exchange(waiting_, {})) {
    const StoredTensor& codes = half.stored.first_codes();
    faults.push_back(
        {make_finding(Code::missing_part, {codes.file->path()},
                      "{}: it is one half of {}, and {} is missing; is a shard missing?",
                      quote(half.stored.name), quote(name), quote(half.other_name)),
         &codes, half.other_name});
    tensors.push_back(std::move(half.stored));
  }
}

std::vector<Finding> find_name_clashes(std::span<const OutputTensor> tensors) {
  std::vector<Finding> clashes;
  std::unordered_map<std::string_view, const OutputTensor*> named(tensors.size());
  for (const OutputTensor& tensor : tensors) {
    const auto [earlier, is_new] = named.emplace(tensor.name, &tensor);
    if (is_new && tensor.name != "__metadata__") continue;
    clashes.push_back(
        make_finding(Code::name_clash, tensor.location(), "both {} and {} would be named {}",
                     is_new ? "the header's metadata" : quote(earlier->second->first_codes().name),
                     quote(tensor.first_codes().name), quote(tensor.name)));
  }
  return clashes;
}

}  // namespace unquant
