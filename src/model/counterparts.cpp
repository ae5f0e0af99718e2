#include "model/counterparts.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "architecture/names.h"
#include "model/selection.h"

namespace unquant {
namespace {

bool is_wrapping(std::string_view component) {
  return is_one_of(component, {"model", "module", "base_model"}) || is_wrapper_name(component);
}

std::string without_wrappers(std::string_view name) {
  std::string rest;
  for (const std::string_view component : split(name, '.')) {
    if (!is_wrapping(component))
      rest.append(component == "block_sparse_moe" ? "mlp" : component).append(".");
  }
  return rest;
}

struct Unpaired {
  const OutputTensor* tensor;
  LoadedName name;
  bool is_taken = false;
};
using Members = std::vector<Unpaired*>;

/// How the tensors of one side make up the tensor in memory.
struct Cutting {
  size_t axis = 0;  ///< Along which they follow each other.
  bool is_transposed = false;
};

/// Nothing if the loader does more to them than can be undone by taking runs of their values.
std::optional<Cutting> cutting_of(const Members& members) {
  using enum ConversionStep::Action;
  const LoadedName& first = members.front()->name;
  const RenamingRule* converter = first.place ? first.place->converter : nullptr;
  const auto rank = static_cast<i64>(members.front()->tensor->shape.size());
  const auto from_front = [&](i64 axis) { return axis < 0 ? axis + rank : axis; };
  Cutting cutting;
  for (const auto& [action, axis, other_axis] :
       converter ? converter->steps : std::vector<ConversionStep>()) {
    const bool is_alone = converter->steps.size() == 1;
    const i64 at = from_front(axis);
    if ((action == join || action == cut) && is_alone && at >= 0 &&
        at < std::max<i64>(rank - 1, 1)) {
      cutting.axis = static_cast<size_t>(at);
    } else if (action == transpose && is_alone && at + from_front(other_axis) == 2 * rank - 3) {
      cutting.is_transposed = true;
    } else if (!(action == stack && axis == 0) && !(action == join && axis == 1 && first.expert) &&
               !(action == orient && is_alone)) {
      return std::nullopt;
    }
  }
  return cutting;
}

bool can_be_transposed(const OutputTensor& tensor) {
  return tensor.segments.size() == 1 && tensor.shape.size() >= 2 && tensor.units() > 0 &&
         tensor.units() == tensor.main_recipe().units() && holds_floats(tensor) &&
         tensor.stored_dtype() != DType::F64 &&
         (!tensor.quantized() || tensor.main_recipe().rows > 1);
}

/// Tensors of the two sides that hold the same values.
struct Link {
  std::vector<OutputTensor> tuned;
  std::vector<const OutputTensor*> base;
  size_t position;
  std::string block;
  size_t axis = 0;
  std::optional<u64> experts{};

  bool is_one_to_one() const { return tuned.size() == 1 && base.size() == 1; }

  bool is_stack() const {
    return tuned.size() == 1 && tuned[0].shape.size() == 3 && can_be_transposed(tuned[0]) &&
           contains_any(tuned[0].name, {"experts", "moe"});
  }

  bool fits(bool transposed = false) const {
    std::vector<Shape> shapes;
    shapes.reserve(tuned.size() + base.size());
    for (const OutputTensor& tensor : tuned) shapes.push_back(tensor.shape);
    if (transposed) std::swap(shapes[0][1], shapes[0][2]);
    for (const OutputTensor* tensor : base) shapes.push_back(tensor->shape);
    if (is_one_to_one()) return shapes[0] == shapes[1];

    std::array<u64, 2> totals{};
    for (size_t i = 0; i < shapes.size(); ++i) {
      const Shape& shape = shapes[i];
      totals[i < tuned.size() ? 0 : 1] += element_count(shape);
      if (shape.size() <= axis || element_count(shape) == 0 ||
          !std::equal(shape.begin(), shape.begin() + static_cast<i64>(axis), shapes[0].begin()) ||
          (shape.size() > 1 && shape.back() != shapes[0].back()) ||
          (experts && shape.size() == 3 && shape[0] != *experts))
        return false;
    }
    return totals[0] == totals[1];
  }
};

/// Cuts and joins the fine-tune's tensors into the base's. Nothing if one cannot be cut.
std::optional<std::vector<OutputTensor>> recut(const Link& link) {
  // Where tensors follow each other along a later axis, they take turns for each index before it.
  const u64 turns = element_count(std::span(link.base.front()->shape).first(link.axis));
  std::vector<std::vector<OutputTensor>> parts(link.base.size());
  for (u64 turn = 0; turn < turns; ++turn) {
    auto from = link.tuned.begin();
    u64 used = 0;
    for (size_t i = 0; i < link.base.size(); ++i) {
      for (u64 wanted = element_count(link.base[i]->shape) / turns; wanted > 0;) {
        const u64 each = from->units() / turns;
        const u64 count = std::min(wanted, each - used);
        if (count < from->units() && from->segments.size() > 1) return std::nullopt;
        parts[i].push_back(count == from->units() ? *from
                                                  : slice_of(*from, turn * each + used, {count}));
        wanted -= count;
        used = (used + count) % each;
        if (used == 0) ++from;
      }
    }
  }
  std::vector<OutputTensor> made;
  made.reserve(parts.size());
  for (size_t i = 0; i < parts.size(); ++i)
    made.push_back(concatenate(std::move(parts[i]), link.base[i]->name, link.base[i]->shape));
  return made;
}

class Pairer {
 public:
  Pairer(std::span<const OutputTensor> tuned, std::span<const OutputTensor* const> base,
         const Schema* schema)
      : tuned_(tuned) {
    for (const OutputTensor& tensor : tuned) sides_[0].push_back({&tensor, {schema, tensor.name}});
    for (const OutputTensor* tensor : base) sides_[1].push_back({tensor, {schema, tensor->name}});
    if (schema) gather_cut_tensors(*schema);
  }

  Counterparts run() {
    pair_by([](const Unpaired& each) { return each.tensor->name; }, false);
    using Loosening = std::string (*)(std::string_view);
    for (const Loosening loosen : std::array<Loosening, 3>{
             [](std::string_view name) { return std::string(name); }, without_wrappers,
             [](std::string_view name) { return bare_name(without_wrappers(name)); }}) {
      pair_by([&](const Unpaired& each) { return loosen(each.name.whole) + each.name.role(); },
              false);
      pair_by([&](const Unpaired& each) { return loosen(each.name.whole); }, true);
    }
    orient_stacks();
    for (const Link& link : links_) finish(link);
    for (size_t side = 0; side < sides_.size(); ++side) {
      for (const Unpaired& each : sides_[side]) {
        if (!each.is_taken)
          (side == 0 ? result_.only_in_tuned : result_.only_in_base).push_back(each.tensor);
      }
    }
    return std::move(result_);
  }

 private:
  /// The tensors that the loader cuts from one, such as q, k and v, all go by the first's name.
  void gather_cut_tensors(const Schema& schema) {
    std::unordered_map<const WantedTensor*, std::pair<const WantedTensor*, size_t>> cut;
    for (const auto& side : sides_) {
      for (const Unpaired& each : side) {
        if (!each.name.place || !each.name.is_converted || each.name.expert) continue;
        const auto targets = schema.targets_of(*each.name.place);
        for (size_t i = 1; i < targets.size(); ++i) cut[targets[i]] = {targets.front(), i};
      }
    }
    for (auto& side : sides_) {
      for (Unpaired& each : side) {
        if (!each.name.place || each.name.is_converted) continue;
        const auto found = cut.find(&schema.tensors[each.name.place->tensor]);
        if (found == cut.end()) continue;
        each.name.whole = found->second.first->name;
        each.name.part = found->second.second;
      }
    }
  }

  /// Links the tensors that have one key: one of each side, or else all the parts of one whole.
  void pair_by(const auto& key_of, bool as_wholes) {
    std::map<std::string, std::array<Members, 2>> alike;
    for (size_t side = 0; side < sides_.size(); ++side) {
      for (Unpaired& each : sides_[side]) {
        if (!each.is_taken) alike[key_of(each)][side].push_back(&each);
      }
    }
    for (auto& [key, members] : alike) {
      auto& [ours, theirs] = members;
      if (ours.empty() || theirs.empty()) continue;
      if (!as_wholes && ours.size() + theirs.size() == 2) add_link(ours, theirs);
      if (as_wholes && is_one_whole(ours) && is_one_whole(theirs)) link_wholes(ours, theirs);
    }
  }

  static bool is_one_whole(Members& members) {
    const auto order = [](const Unpaired* each) {
      return std::pair(each->name.expert, each->name.part);
    };
    std::ranges::sort(members, {}, order);
    const LoadedName& first = members.front()->name;
    return std::ranges::adjacent_find(members, {}, order) == members.end() &&
           std::ranges::all_of(members, [&](const Unpaired* each) {
             return each->name.whole == first.whole &&
                    each->name.is_converted == first.is_converted;
           });
  }

  Link& add_link(const Members& ours, const Members& theirs) {
    const auto position = static_cast<size_t>(ours.front()->tensor - tuned_.data());
    Link& link = links_.emplace_back(
        Link{{}, {}, position, std::string(module_of(theirs.front()->name.whole))});
    for (Unpaired* each : ours) link.tuned.push_back(*each->tensor);
    for (Unpaired* each : theirs) link.base.push_back(each->tensor);
    for (const Members* members : {&ours, &theirs}) {
      for (Unpaired* each : *members) each->is_taken = true;
    }
    return link;
  }

  void link_wholes(const Members& ours, const Members& theirs) {
    // Had both sides stored the whole alike, equal parts would have paired already.
    const LoadedName& our_last = ours.back()->name;
    const LoadedName& their_last = theirs.back()->name;
    if (our_last.is_converted == their_last.is_converted) return;
    const auto cutting = cutting_of(our_last.is_converted ? ours : theirs);
    Link& link = add_link(ours, theirs);
    if (!cutting || (cutting->is_transposed && !can_be_transposed(link.tuned.front()))) {
      refuse(link, Code::unsupported,
             "is rearranged by the loader in a way that cannot be undone here; load the model in "
             "transformers, and save it with save_pretrained");
      links_.pop_back();
      return;
    }
    if (cutting->is_transposed) link.tuned.front() = transpose(std::move(link.tuned.front()));
    link.axis = cutting->axis;
    if (const auto last = our_last.expert ? our_last.expert : their_last.expert)
      link.experts = *last + 1;
  }

  /// One stack may be square, so a block's stacks are transposed if only that makes them all fit.
  void orient_stacks() {
    std::map<std::string_view, std::vector<Link*>> blocks;
    for (Link& link : links_) {
      if (link.is_stack()) blocks[link.block].push_back(&link);
    }
    for (const auto& [block, stacks] : blocks) {
      if (std::ranges::all_of(stacks, [](const Link* link) { return link->fits(); }) ||
          !std::ranges::all_of(stacks, [](const Link* link) { return link->fits(true); }))
        continue;
      for (Link* link : stacks) link->tuned.front() = transpose(std::move(link->tuned.front()));
    }
  }

  void finish(const Link& link) {
    if (link.is_one_to_one() && !link.experts) {
      result_.matches.push_back({link.base.front(), link.tuned.front(), link.position});
      result_.matches.back().tensor.name = link.base.front()->name;
      return;
    }
    if (!link.fits()) {
      return refuse(
          link, Code::shape_differs,
          fmt::format("is {}, and cannot be cut or joined to make {} of {}",
                      shape_text(link.tuned.front().shape), count_of(link.base.size(), "tensor"),
                      shape_text(link.base.front()->shape)));
    }
    auto made = recut(link);
    if (!made)
      return refuse(link, Code::unsupported, "is joined from parts, and cannot be cut again");
    for (size_t i = 0; i < link.base.size(); ++i)
      result_.matches.push_back({link.base[i], std::move((*made)[i]), link.position});
  }

  void refuse(const Link& link, Code code, std::string_view reason) {
    const OutputTensor& ours = link.tuned.front();
    const std::string& theirs = link.base.front()->name;
    result_.faults.push_back(make_finding(code, {ours.location().file, theirs},
                                          "{} stands for the base's {}, but {}", quote(ours.name),
                                          quote(theirs), reason));
  }

  std::span<const OutputTensor> tuned_;
  std::array<std::vector<Unpaired>, 2> sides_;
  std::vector<Link> links_;
  Counterparts result_;
};

}  // namespace

LoadedName::LoadedName(const Schema* schema, std::string_view name) : stored(name), whole(name) {
  for (std::string_view rest = name; schema && !place;) {
    place = schema->place_of(rest);
    if (place) stored = rest;
    const size_t dot = rest.find('.');
    if (dot == std::string_view::npos || !is_wrapping(rest.substr(0, dot))) break;
    rest.remove_prefix(dot + 1);
  }
  if (place) {
    whole = schema->tensors[place->tensor].name;
    is_converted = place->converter != nullptr;
    part = place->source;
    if (is_converted && place->converter->does(ConversionStep::Action::stack))
      expert = last_number(name);
    return;
  }
  // Without a schema, experts are taken to be stacked as transformers usually does it.
  const std::string usual = with_usual_projection(name);
  const auto parsed = parse_expert_name(usual);
  if (!parsed || !parsed->projection || parsed->bias) return;
  whole = parsed->stack();
  is_converted = true;
  expert = parsed->expert;
  part = parsed->projection == Projection::up ? 1 : 0;
}

std::string LoadedName::role() const {
  return fmt::format("{}{}.{}", is_converted ? '#' : '=', expert.value_or(0), part);
}

Counterparts find_counterparts(std::span<const OutputTensor> tuned,
                               std::span<const OutputTensor* const> base, const Schema* schema) {
  return Pairer(tuned, base, schema).run();
}

}  // namespace unquant
