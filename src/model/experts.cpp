#include "model/experts.h"

#include <algorithm>
#include <array>
#include <map>

#include "architecture/architecture.h"
#include "architecture/names.h"
#include "architecture/rearranging.h"
#include "model/dimensions.h"
#include "tensor/output_tensor.h"

namespace unquant {
namespace {

/// One expert's weights and biases, each null if it is absent.
struct Expert {
  std::array<const OutputTensor*, 4> matrices{};  ///< By `Projection`.
  std::array<const OutputTensor*, 4> biases{};

  const OutputTensor* find(Projection projection, bool bias) const {
    return (bias ? biases : matrices)[static_cast<size_t>(projection)];
  }
};

struct ExpertBlocks {
  /// By block, then number. These point into the `Recognition`, or into `restored`.
  std::map<std::string_view, std::map<u64, Expert>> blocks;

  /// Biases that recognition dropped because they are zero, but that the stacks need.
  std::map<const StoredTensor*, OutputTensor> restored;

  /// Why the experts cannot be written in the layout; empty if they can.
  std::vector<Finding> faults;
};

constexpr std::array<std::string_view, 3> projection_modules{"gate_proj", "up_proj", "down_proj"};

class BlockFinder {
 public:
  BlockFinder(const ExpertLayout& layout, const Description& about)
      : layout_(layout),
        about_(about),
        counts_(Dimensions(about.config.model).text_expert_counts()) {}

  ExpertBlocks run(const Recognition& found) {
    for (const auto* list : {&found.tensors, &found.borrowed}) {
      for (const OutputTensor& tensor : *list) attempt([&] { add(tensor); });
    }
    if (result_.blocks.empty()) return {};
    for (const RefusedWeight& weight : found.refused) {
      if (!layout_.is_split(weight.name)) continue;
      result_.faults.push_back(make_finding(Code::unsupported, about_.location(),
                                            "the experts cannot be put together without {}",
                                            quote(weight.name)));
      return std::move(result_);
    }
    for (auto& entry : result_.blocks) attempt([&] { check_block(entry.first, entry.second); });
    return std::move(result_);
  }

 private:
  /// Runs `action` and records the fault that it throws, so that each block gets at most one.
  void attempt(const auto& action) {
    try {
      action();
    } catch (const Error& error) {
      result_.faults.push_back(error.finding());
    }
  }

  void add(const OutputTensor& tensor) {
    const auto name = layout_.parse(tensor.name);
    if (!name) return;
    if (!name->projection || (name->bias && !layout_.biases))
      homeless_.try_emplace(name->block, &tensor);
    if (!layout_.is_split(tensor.name)) return;
    Expert& expert = result_.blocks[name->block][name->expert];
    if (!name->projection) return;
    auto& slot =
        (name->bias ? expert.biases : expert.matrices)[static_cast<size_t>(*name->projection)];
    if (slot) refuse_twins(*slot, tensor);
    slot = &tensor;
  }

  [[noreturn]] static void refuse_twins(const OutputTensor& a, const OutputTensor& b) {
    fail(Code::name_clash, b.location(),
         "{} and {} hold the same part of one expert; remove the stale one", quote(a.name),
         quote(b.name));
  }

  template <class... Args>
  [[noreturn]] void refuse_names(fmt::format_string<Args...> reason, Args&&... args) const {
    fail(Code::foreign_names, about_.location(),
         "the result would not load as a {} model: {}; --allow foreign-names decodes it under the "
         "stored names",
         quote(about_.model_type), fmt::format(reason, std::forward<Args>(args)...));
  }

  void check_block(std::string_view block, std::map<u64, Expert>& experts) {
    using enum ExpertLayout::Form;
    if (layout_.form == unknown)
      refuse_names("the experts of {} are stored one by one, and it wants them fused",
                   quote(block));
    if (const auto other = homeless_.find(block); other != homeless_.end())
      refuse_names("it has no place for {}", quote(other->second->name));
    if (layout_.form != one_by_one) check_count(block, experts);

    sizes_.reset();

    for (auto& [number, expert] : experts) {
      if (layout_.biases) restore_biases(expert);
      check_expert(block, number, expert, false);
      if (layout_.biases) check_expert(block, number, expert, true);
    }
    if (!layout_.oriented_by_shape || !sizes_) return;
    if (sizes_->hidden == sizes_->inner || sizes_->hidden == 2 * sizes_->inner)
      refuse_names("its experts are square, so the loader cannot tell which way round they are");
  }

  void check_count(std::string_view block, const std::map<u64, Expert>& experts) const {
    const u64 seen = experts.rbegin()->first + 1;
    const bool stated = !counts_.empty() && !is_side_name(block) && !has_value(counts_, seen);
    const u64 count =
        stated ? std::ranges::max(counts_, {}, &Dimensions::Count::value).value : seen;
    if (seen > count) {
      fail(Code::expert_count, about_.location(),
           "{}, but {} has {} experts; correct the config, or remove the stale ones",
           counts_text(counts_), quote(block), seen);
    }
    u64 absent = 0;
    while (experts.contains(absent)) ++absent;
    if (absent < count) refuse_missing(fmt::format("{}.experts.{}", block, absent));
  }

  [[noreturn]] void refuse_missing(const std::string& name) const {
    fail(Code::missing_expert, {about_.location().file, name},
         "{} is missing, so the experts cannot be stacked; is a shard missing?", quote(name));
  }

  void restore_biases(Expert& expert) {
    for (size_t i = 0; i < expert.matrices.size(); ++i) {
      if (!expert.matrices[i] || expert.biases[i]) continue;
      const std::string name =
          std::string(module_of(expert.matrices[i]->first_codes().name)) + "bias";
      const StoredTensor* stored = about_.weights.find(name);
      if (stored && about_.weights.is_of_model(*stored))
        expert.biases[i] = &result_.restored.try_emplace(stored, *stored).first->second;
    }
  }

  void check_expert(std::string_view block, u64 number, const Expert& expert, bool bias) {
    using enum Projection;
    const OutputTensor* both = expert.find(gate_and_up, bias);
    if (both) check_part(*both, gate_and_up, bias);
    for (const Projection projection : {gate, up, down}) {
      const OutputTensor* part = expert.find(projection, bias);
      const bool covered = both && projection != down;
      if (part && covered) refuse_twins(*both, *part);
      if (part) check_part(*part, projection, bias);
      if (part || covered || layout_.form == ExpertLayout::Form::one_by_one) continue;
      refuse_missing(fmt::format("{}.experts.{}.{}.{}", block, number,
                                 projection_modules[static_cast<size_t>(projection)],
                                 bias ? "bias" : "weight"));
    }
  }

  void check_part(const OutputTensor& part, Projection projection, bool bias) {
    const bool is_down = projection == Projection::down;
    const u64 copies = projection == Projection::gate_and_up ? 2 : 1;
    if (!bias && (part.shape.size() != 2 || part.units() == 0))
      fail(Code::bad_layout, part.location(), "{} is {}, and an expert's weight is a matrix",
           quote(part.name), shape_text(part.shape));
    if (!sizes_) sizes_ = {part.shape[is_down ? 1 : 0] / copies, part.shape[is_down ? 0 : 1]};
    Shape wanted{copies * sizes_->inner, sizes_->hidden};
    if (is_down) std::swap(wanted[0], wanted[1]);
    if (bias) wanted.pop_back();
    if (part.shape != wanted)
      fail(Code::bad_layout, part.location(), "{} is {}, where the other experts call for {}",
           quote(part.name), shape_text(part.shape), shape_text(wanted));
    if (layout_.form != ExpertLayout::Form::one_by_one) check_type(part);
  }

  void check_type(const OutputTensor& part) const {
    const Recipe& recipe = part.main_recipe();
    if (part.quantized()) {
      const bool splits_bytes = recipe.rows == 1 && part.shape.back() * recipe.coding.bits % 8 != 0;
      if (layout_.transposed && splits_bytes)
        fail(Code::unsupported, part.location(),
             "{} has rows that end inside a byte, and so cannot be transposed", quote(part.name));
      return;
    }
    const DType type = part.stored_dtype();
    if (!is_output_type(type))
      fail(Code::bad_layout, part.location(), "{} is {}, and only F16, BF16 and F32 can be stacked",
           quote(part.name), dtype_name(type));
  }

  struct Sizes {
    u64 inner;
    u64 hidden;
  };

  const ExpertLayout& layout_;
  const Description& about_;
  const Dimensions::Counts counts_;
  ExpertBlocks result_;
  std::map<std::string_view, const OutputTensor*> homeless_;  // Misfit tensors, by block.

  std::optional<Sizes> sizes_;  // Of the block that is being checked.
};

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
  const ExpertBlocks blocks = BlockFinder(layout, about).run(found);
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

  // Selection goes by dense names, so findings must follow their tensors to the new names.
  for (Finding& finding : found.findings)
    finding.location.tensor = fuser.new_name(finding.location.tensor);
  for (RefusedWeight& weight : found.refused) weight.name = fuser.new_name(weight.name);

  std::erase_if(found.dropped,
                [&](const StoredTensor* tensor) { return blocks.restored.contains(tensor); });
  found.tensors = std::move(fused);
  return {};
}

}  // namespace unquant
