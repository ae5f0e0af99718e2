#include "architecture/rearranging.h"

#include <algorithm>
#include <unordered_map>

#include "tensor/constant.h"

namespace unquant {
namespace {

/// A header can claim any number of experts or heads in a few bytes, and each would cost a copy of
/// a recipe, so their number is bounded.
constexpr u64 most_pieces = 1'000'000;
constexpr u64 most_linear_heads = 4096;

template <class... Args>
[[noreturn]] void refuse_stored(Code code, const OutputTensor& tensor,
                                fmt::format_string<Args...> reason, Args&&... args) {
  fail(code, {tensor.location().file}, "{}, {}: {}", quote(tensor.name),
       tensor.first_codes().type_text(), fmt::format(reason, std::forward<Args>(args)...));
}

/// Refuses a tensor unless it has this rank as stored, and values that the kernels can write.
void require_rank(const OutputTensor& tensor, size_t rank) {
  const DType type = tensor.stored_dtype();
  const StoredTensor& codes = tensor.first_codes();
  if (!tensor.quantized() && !is_output_type(type))
    refuse_stored(Code::bad_layout, tensor,
                  "the architecture needs F32, F16, BF16 or quantized values here");
  const bool is_reshaped = (codes.blocks || !tensor.quantized()) &&
                           tensor.units() == element_count(codes.value_shape()) &&
                           tensor.shape != codes.value_shape();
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

/// Gives log(-x). A recipe transforms only parameters, so the tensor is its own bias, under a scale
/// of zero.
OutputTensor logarithm_of_negated(OutputTensor tensor) {
  require_rank(tensor, 1);
  if (tensor.quantized()) refuse_stored(Code::bad_layout, tensor, "it cannot be in blocks");
  Recipe& recipe = tensor.segments.front().recipe;
  static const Constant zero(0, most_linear_heads);
  recipe.block_columns = 1;
  recipe.add_grid(Role::scale, zero.tensor());
  recipe.add_grid(Role::bias, recipe.codes()).transform = Transform::logarithm_of_negated;
  return tensor;
}

bool can_be_cut_every(const OutputTensor& tensor, u64 length) {
  return !tensor.quantized() || length % tensor.main_recipe().coding.block_values == 0;
}

/// Deals out runs of `length` values to so many hands in turn. For that, the stored runs are read
/// as the rows of several matrices, which have a wider pitch and lie within each other.
std::vector<OutputTensor> deal(OutputTensor tensor, u64 hands, u64 length) {
  const u64 share = tensor.units() / hands;
  Segment& segment = tensor.segments.front();
  Recipe& recipe = segment.recipe;
  const u64 all = recipe.units();
  recipe.columns = length;
  recipe.matrices = hands;
  recipe.rows = all / length / hands;
  recipe.matrix_pitch = recipe.codes().bytes / (all / length);
  recipe.pitch = hands * recipe.matrix_pitch;
  const u64 first = std::exchange(segment.first, 0) / hands;
  segment.count = all;
  std::vector<OutputTensor> dealt;
  dealt.reserve(hands);
  for (u64 hand = 0; hand < hands; ++hand)
    dealt.push_back(slice_of(tensor, hand * (all / hands) + first, {share}));
  return dealt;
}

/// The first half of each head is its even stored rows, and the second half its odd ones.
OutputTensor unpair_rows(const OutputTensor& tensor, bool bias, u64 heads) {
  require_rank(tensor, bias ? 1 : 2);
  const u64 rows = tensor.shape.front();
  const u64 columns = tensor.units() / rows;
  const Segment& segment = tensor.segments.front();
  if (heads == 0 || rows % heads != 0 || rows / heads % 2 != 0 ||
      (segment.first / columns | segment.recipe.units() / columns) % 2 != 0) {
    refuse_stored(Code::bad_layout, tensor, "its rows do not make {} of an even size",
                  heads == 0 ? "a stated number of heads" : count_of(heads, "head"));
  }
  if (!can_be_cut_every(tensor, columns))
    refuse_stored(Code::bad_layout, tensor, "a bias cannot be in blocks");
  return interleave(deal(tensor, 2, columns), tensor.units() / 2 / heads, tensor.name,
                    tensor.shape);
}

/// The size of a value head, along an axis that has `length` for all of them.
u64 value_head_size(const OutputTensor& tensor, u64 length, const HeadCounts& heads) {
  const u64 values = heads.linear_values;
  if (values == 0 || values > most_linear_heads || heads.linear_keys == 0 ||
      values % heads.linear_keys != 0 || length == 0 || length % values != 0) {
    refuse_stored(Code::bad_layout, tensor,
                  "it does not fit the {} value heads and {} key heads that are stated", values,
                  heads.linear_keys);
  }
  return length / values;
}

/// Puts the value heads of each key head side by side again, in the range that `tensor` is.
OutputTensor regroup(const OutputTensor& tensor, u64 head_units, const HeadCounts& heads) {
  const u64 round = heads.linear_keys * head_units;
  std::vector<OutputTensor> rounds;
  for (u64 first = 0; first < tensor.units(); first += round)
    rounds.push_back(slice_of(tensor, first, {round}));
  return interleave(std::move(rounds), head_units, tensor.name, tensor.shape);
}

OutputTensor with_lost_axis(OutputTensor tensor, Rule::Form form) {
  Shape& shape = tensor.shape;
  if (form == Rule::Form::kernel && shape.size() == 3 && shape[2] == 1) shape.pop_back();
  if (form == Rule::Form::kernel && shape.size() == 2) shape.insert(shape.begin() + 1, 1);
  if (form == Rule::Form::one_row && shape.size() == 1) shape.insert(shape.begin(), 1);
  return tensor;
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
  if (layer.join == Join::matrix_rows) {
    const u64 run = halves[0].units() / shape[0];
    shape[1] *= 2;
    return interleave(std::move(halves), run, {}, std::move(shape));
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
  const auto rule = std::find_if(rules.rbegin(), rules.rend(), [&](const Rule& each) {
    return each.form == Rule::Form::parameter ? name == each.stored : stored == each.stored;
  });
  if (rule == rules.rend()) return std::nullopt;
  const auto other = std::ranges::find_if(rules, [&](const Rule& each) {
    return each.original == rule->original && each.stored != rule->stored;
  });
  return RuleMatch{&*rule, std::string(prefix).append(rule->original), bias,
                   other == rules.end() ? nullptr : &*other};
}

std::array<OutputTensor, 3> cut_attention(const OutputTensor& fused, u64 query_heads,
                                          u64 key_heads) {
  require_rank(fused, fused.shape.size() == 1 ? 1 : 2);
  const u64 rows = fused.shape.front();
  if (query_heads == 0 || key_heads == 0 || std::max(query_heads, key_heads) > rows ||
      rows % (query_heads + 2 * key_heads) != 0)
    refuse_stored(Code::bad_layout, fused, "its rows do not make the heads that are stated");
  const u64 size = rows / (query_heads + 2 * key_heads);
  const auto part = [&](u64 before, u64 heads) {
    Shape shape = fused.shape;
    shape.front() = heads * size;
    return slice_of(fused, before * size * (fused.units() / rows), std::move(shape));
  };
  return {part(0, query_heads), part(query_heads, key_heads),
          part(query_heads + key_heads, key_heads)};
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
  const std::string leaf = rule->form == Rule::Form::parameter ? "" : bias ? ".bias" : ".weight";
  const std::string name = module + leaf;
  const std::string stack_name = module + (bias ? "_bias" : "");
  const Rule::Form form = match.bias ? Rule::Form::module : match.rule->form;
  const auto keep = [&](OutputTensor kept, const std::string& as) {
    tensors.emplace_back(with_lost_axis(std::move(kept), form)).name = as;
  };
  switch (rule->edit) {
    case none: return keep(tensor, name);
    case drop: return dropped.push_back(&tensor.first_codes());
    case norm_plus_one: return keep(bias ? tensor : less_one(tensor), name);
    case query_pairs: return keep(unpair_rows(tensor, bias, heads_.queries), name);
    case key_pairs: return keep(unpair_rows(tensor, bias, heads_.keys), name);
    case value_rows:
    case last_value_rows: return keep(regroup_rows(tensor, rule->edit == last_value_rows), name);
    case value_columns: return keep(bias ? tensor : regroup_columns(tensor), name);
    case value_decays:
      if (tensor.units() != heads_.linear_values) {
        refuse_stored(Code::bad_layout, tensor, "it needs one number for each value head");
      }
      return keep(regroup_rows(logarithm_of_negated(tensor), false), name);
    case each_expert: return add_each_expert(tensor, {name}, bias);
    case each_gate_and_up:
      return add_each_expert(
          tensor, {name, fmt::format("{}{}{}", module_of(module), rule->up, leaf)}, bias);
    case upper_rows:
    case lower_rows:
      require_rank(tensor, 3);
      return add_half(tensor, match, tensor,
                      {stack_name, Join::matrix_rows, rule->edit == lower_rows});
    case left_columns:
    case right_columns:
      return add_half(tensor, match, with_axes_swapped(tensor, bias),
                      {stack_name, Join::columns, rule->edit == right_columns});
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

OutputTensor Rearranger::regroup_rows(const OutputTensor& tensor, bool has_keys) const {
  require_rank(tensor, tensor.shape.size() == 1 ? 1 : 2);
  const u64 rows = tensor.shape.front();
  const u64 columns = tensor.units() / rows;
  const u64 keys =
      checked_product(Shape{2, heads_.linear_keys, heads_.linear_key_size}).value_or(rows);
  const u64 before = !has_keys ? 0 : keys == 0 ? rows : std::min(keys, rows);
  const u64 size = value_head_size(tensor, rows - before, heads_) * columns;
  if (before == 0) return regroup(tensor, size, heads_);
  const OutputTensor values = slice_of(tensor, before * columns, {(rows - before) * columns});
  return concatenate({slice_of(tensor, 0, {before * columns}), regroup(values, size, heads_)},
                     tensor.name, tensor.shape);
}

OutputTensor Rearranger::regroup_columns(const OutputTensor& tensor) {
  require_rank(tensor, 2);
  const u64 columns = tensor.shape[1];
  const u64 size = value_head_size(tensor, columns, heads_);
  const u64 round = heads_.linear_keys * size;
  if (can_be_cut_every(tensor, round))
    return interleave(deal(tensor, columns / round, round), size, tensor.name, tensor.shape);
  // Only a small model has blocks that are longer than a head for each key head.
  count_pieces(tensor, tensor.units() / round);
  std::vector<OutputTensor> rows;
  for (u64 first = 0; first < tensor.units(); first += columns)
    rows.push_back(regroup(slice_of(tensor, first, {columns}), size, heads_));
  return concatenate(std::move(rows), tensor.name, tensor.shape);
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
