#include "model/expert_blocks.h"

#include <algorithm>

#include "model/dimensions.h"

namespace unquant {
namespace {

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
  /// One fault in a block is enough.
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
    if (!is_dense_float(type) || type == DType::F64)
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
  std::map<std::string_view, const OutputTensor*> homeless_;  // By block.

  std::optional<Sizes> sizes_;  // Of the block that is being checked.
};

}  // namespace

ExpertBlocks find_expert_blocks(const Recognition& found, const ExpertLayout& layout,
                                const Description& about) {
  return BlockFinder(layout, about).run(found);
}

}  // namespace unquant
