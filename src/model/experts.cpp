#include "model/experts.h"

#include <algorithm>
#include <unordered_map>

#include "model/expert_blocks.h"
#include "tensor/output_tensor.h"

namespace unquant {
namespace {

using Experts = std::map<u64, Expert>;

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
    for (const auto& [block, experts] : found.blocks) add_block(published(block), experts);
  }

  /// What takes the place of `tensor`: itself, perhaps renamed, or the tensors that start with it.
  void replace(const OutputTensor& tensor, std::vector<OutputTensor>& out) {
    if (!layout_.is_split(tensor.name)) {
      out.emplace_back(tensor).name = published_member(tensor.name);
      return;
    }
    const auto [begin, end] = made_.equal_range(&tensor.first_codes());
    for (auto made = begin; made != end; ++made) out.push_back(std::move(made->second));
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

  void add_block(const std::string& block, const Experts& experts) {
    for (size_t part = 0; part < layout_.names.size(); ++part) {
      if (layout_.form == ExpertLayout::Form::one_by_one) {
        add_each(block, experts, part);
        continue;
      }
      add_stack(block, experts, part, false);
      if (layout_.biases) add_stack(block, experts, part, true);
    }
  }

  void add_each(const std::string& block, const Experts& experts, size_t part) {
    for (const auto& [number, expert] : experts) {
      std::optional<OutputTensor> tensor = single(expert, static_cast<Projection>(part));
      if (!tensor) continue;
      tensor->name = name_of(block, number, part, false);
      const StoredTensor* anchor = &tensor->first_codes();
      made_.emplace(anchor, std::move(*tensor));
    }
  }

  void add_stack(const std::string& block, const Experts& experts, size_t part, bool bias) {
    std::vector<OutputTensor> layers;
    for (const auto& [number, expert] : experts) {
      if (layout_.form == ExpertLayout::Form::three_stacks) {
        layers.push_back(single(expert, static_cast<Projection>(part)).value());
      } else {
        layers.push_back(part == 0 ? gate_and_up(expert, bias)
                                   : turned(*expert.find(Projection::down, bias)));
      }
    }
    Shape shape = layers.front().shape;
    shape.insert(shape.begin(), layers.size());
    // A stack stands where its first part stood. A restored bias stood nowhere.
    const StoredTensor* anchor = &layers.front().first_codes();
    if (found_.restored.contains(anchor))
      anchor = &experts.begin()->second.find(Projection::down, false)->first_codes();
    made_.emplace(anchor,
                  concatenate(std::move(layers), name_of(block, 0, part, bias), std::move(shape)));
  }

  static std::optional<OutputTensor> single(const Expert& expert, Projection projection) {
    if (const OutputTensor* own = expert.find(projection, false)) return *own;
    const OutputTensor* both = expert.find(Projection::gate_and_up, false);
    if (!both || projection == Projection::down) return std::nullopt;
    return slice_of(*both, projection == Projection::up ? both->units() / 2 : 0,
                    {both->shape[0] / 2, both->shape[1]});
  }

  OutputTensor turned(const OutputTensor& part) const {
    return layout_.transposed && part.shape.size() == 2 ? transpose(part) : part;
  }

  OutputTensor gate_and_up(const Expert& expert, bool bias) const {
    if (const OutputTensor* both = expert.find(Projection::gate_and_up, bias)) return turned(*both);
    std::vector<OutputTensor> parts{turned(*expert.find(Projection::gate, bias)),
                                    turned(*expert.find(Projection::up, bias))};
    Shape shape = parts.front().shape;
    if (!layout_.transposed) {
      shape.front() *= 2;
      return concatenate(std::move(parts), {}, std::move(shape));
    }
    const u64 run = by_parity_ ? 1 : shape.back();
    shape.back() *= 2;
    return interleave(std::move(parts), run, {}, std::move(shape));
  }

  const ExpertLayout& layout_;
  const ExpertBlocks& found_;
  bool by_parity_;
  std::multimap<const StoredTensor*, OutputTensor> made_;  // By the codes whose place they take.
};

}  // namespace

bool has_split_experts(const Recognition& found, const Description& about) {
  const ExpertLayout* layout = find_expert_layout(about);
  const auto is_split = [&](const OutputTensor& tensor) { return layout->is_split(tensor.name); };
  return layout && (std::ranges::any_of(found.tensors, is_split) ||
                    std::ranges::any_of(found.borrowed, is_split));
}

std::vector<Finding> fuse_experts(Recognition& found, const Description& about,
                                  const FormatOptions& options) {
  const ExpertLayout& layout = *find_expert_layout(about);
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
