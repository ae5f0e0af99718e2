#include "model/experts.h"

#include <algorithm>
#include <unordered_map>

#include "architecture/rearranging.h"
#include "model/expert_blocks.h"
#include "tensor/output_tensor.h"

namespace unquant {
namespace {

/// Where the rows of gate and up take turns, quantizers cut that matrix in two ways under the same
/// names. Returns whether this one took its even and odd rows, rather than its halves.
std::optional<bool> was_cut_by_parity(const Description& about, const FormatOptions& options) {
  if (const auto assumed = options.assumed("gate-up"); !assumed.empty()) return assumed == "split";
  // The halves came with transformers 5. A quantizer's own version settles nothing: auto-round
  // 0.16.1 has code for both ways.
  const auto major =
      parse_count(split(about.config.model["transformers_version"].string(), '.')[0]);
  return major && *major < 5 ? std::optional(true) : std::nullopt;
}

bool has_separate_gates(const ExpertBlocks& found) {
  return std::ranges::any_of(found.blocks, [](const auto& block) {
    return std::ranges::any_of(block.second, [](const auto& expert) {
      return expert.second.find(Projection::gate, false) ||
             expert.second.find(Projection::gate, true);
    });
  });
}

/// Makes the published tensors of blocks that have passed their checks.
class Fuser {
 public:
  Fuser(const ExpertLayout& layout, const ExpertBlocks& found, bool by_parity)
      : layout_(layout), found_(found), by_parity_(by_parity) {
    for (const auto& [block, experts] : found.blocks) {
      for (const auto& [number, expert] : experts)
        add_expert(published(block), number, expert, &expert == &experts.begin()->second);
    }
  }

  /// What takes the place of `tensor`: itself, perhaps renamed, or the tensors that start with it.
  void replace(const OutputTensor& tensor, std::vector<OutputTensor>& out) {
    if (!layout_.is_split(tensor.name)) {
      out.emplace_back(tensor).name = published_member(tensor.name);
      return;
    }
    const auto [begin, end] = made_.equal_range(&tensor.first_codes());
    for (auto made = begin; made != end; ++made) out.push_back(joiner_.take(made->second));
    made_.erase(begin, end);
  }

  /// The name of the one tensor that a stored name has gone into; empty if there are several.
  std::string new_name(const std::string& name) const {
    const auto parsed = layout_.parse(name);
    if (!parsed || !parsed->projection) return published_member(name);
    const bool two = layout_.form == ExpertLayout::Form::two_stacks;
    if (!two && parsed->projection == Projection::gate_and_up) return {};
    const size_t part =
        two ? parsed->projection == Projection::down : static_cast<size_t>(*parsed->projection);
    return name_of(published(parsed->block), parsed->expert, part, parsed->bias);
  }

 private:
  std::string published(std::string_view block) const {
    const auto stem =
        layout_.block.from.empty() ? std::nullopt : strip_suffix(block, layout_.block.from);
    return stem ? *stem + std::string(layout_.block.to) : std::string(block);
  }

  /// Routers and shared experts move with their block.
  std::string published_member(std::string_view name) const {
    for (size_t dot = name.find('.'); dot != std::string_view::npos;
         dot = name.find('.', dot + 1)) {
      if (!found_.blocks.contains(name.substr(0, dot))) continue;
      std::string member(name.substr(dot + 1));
      if (member.starts_with(layout_.member.from))
        member.replace(0, layout_.member.from.size(), layout_.member.to);
      return fmt::format("{}.{}", published(name.substr(0, dot)), member);
    }
    return std::string(name);
  }

  std::string name_of(std::string_view block, u64 expert, size_t part, bool bias) const {
    if (layout_.form == ExpertLayout::Form::one_by_one)
      return fmt::format("{}.experts.{}.{}", block, expert, layout_.names[part]);
    return fmt::format("{}.{}{}", block, layout_.names[part], bias ? "_bias" : "");
  }

  void add_expert(const std::string& block, u64 number, const Expert& expert, bool is_first) {
    using enum Projection;
    const bool is_stack = layout_.form != ExpertLayout::Form::one_by_one;
    const bool two = layout_.form == ExpertLayout::Form::two_stacks;
    for (const Projection projection : {gate_and_up, gate, up, down}) {
      for (const bool bias : {false, true}) {
        const OutputTensor* stored = expert.find(projection, bias);
        if (!stored) continue;
        const auto add = [&](OutputTensor part, size_t index,
                             Joiner::Join join = Joiner::Join::none) {
          const size_t half = join != Joiner::Join::none && projection == up;
          const Joiner::Place place{name_of(block, number, index, bias), join, half,
                                    is_stack ? std::optional(number) : std::nullopt};
          joiner_.add(layout_.transposed && !bias ? transpose(std::move(part)) : std::move(part),
                      place);
          if (half == 0 && (is_first || !is_stack))
            made_.emplace(anchor_of(*stored, expert), place.name);
        };
        if (two) {
          add(*stored, projection == down,
              projection == gate || projection == up ? gate_and_up_join() : Joiner::Join::none);
        } else if (projection != gate_and_up) {
          add(*stored, static_cast<size_t>(projection));
        } else {
          const Shape half{stored->shape[0] / 2, stored->shape[1]};
          for (const size_t index : {0, 1})
            add(slice_of(*stored, index * element_count(half), half), index);
        }
      }
    }
  }

  Joiner::Join gate_and_up_join() const {
    if (!layout_.transposed) return Joiner::Join::rows;
    return by_parity_ ? Joiner::Join::alternate_columns : Joiner::Join::columns;
  }

  /// A tensor comes in the output where its first part came. A bias that recognition had dropped is
  /// in no list, so its stack comes with the expert's down projection.
  const StoredTensor* anchor_of(const OutputTensor& part, const Expert& expert) const {
    const bool was_dropped = found_.restored.contains(&part.first_codes());
    return &(was_dropped ? *expert.find(Projection::down, false) : part).first_codes();
  }

  const ExpertLayout& layout_;
  const ExpertBlocks& found_;
  bool by_parity_;
  Joiner joiner_;
  std::multimap<const StoredTensor*, std::string> made_;  // By the codes whose place they take.
};

}  // namespace

bool has_split_experts(const Recognition& found, const Description& about) {
  const ExpertLayout* layout = about.expert_layout();
  const auto is_split = [&](const OutputTensor& tensor) { return layout->is_split(tensor.name); };
  return layout && (std::ranges::any_of(found.tensors, is_split) ||
                    std::ranges::any_of(found.borrowed, is_split));
}

std::vector<Finding> fuse_experts(Recognition& found, const Description& about,
                                  const FormatOptions& options) {
  const ExpertLayout& layout = *about.expert_layout();
  const ExpertBlocks blocks = find_expert_blocks(found, layout, about);
  if (!blocks.faults.empty()) return blocks.faults;
  const std::optional<bool> by_parity =
      layout.alternating && has_separate_gates(blocks) ? was_cut_by_parity(about, options) : false;
  if (!by_parity) {
    return {make_finding(
        Code::ambiguous_layout, about.location(),
        "quantizers cut this model's gate_up_proj in two ways under the same names; pass --assume "
        "gate-up=split if llm-compressor 0.14 or later or auto-round 0.16.1 wrote it, or --assume "
        "gate-up=halves for llm-compressor 0.12 and 0.13; 'unquant diff' with the original model "
        "shows a wrong choice")};
  }

  Fuser fuser(layout, blocks, *by_parity);
  std::vector<OutputTensor> fused;
  for (const OutputTensor& tensor : found.tensors) fuser.replace(tensor, fused);
  if (auto clashes = find_name_clashes(fused); !clashes.empty()) return clashes;

  // Selection goes by dense names, and must not part a tensor from what was found about it.
  for (Finding& finding : found.findings)
    finding.location.tensor = fuser.new_name(finding.location.tensor);
  for (RefusedWeight& weight : found.refused) weight.name = fuser.new_name(weight.name);

  std::erase_if(found.dropped,
                [&](const StoredTensor* tensor) { return blocks.restored.contains(tensor); });
  found.tensors = std::move(fused);
  return {};
}

}  // namespace unquant
