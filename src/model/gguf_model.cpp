#include "model/gguf_model.h"

#include <algorithm>
#include <cstring>

#include "checkpoint/gguf_files.h"
#include "model/experts.h"
#include "model/gguf_settings.h"
#include "model/gguf_table.h"
#include "model/numbered_name.h"
#include "tensor/output_tensor.h"

namespace unquant {
namespace {

using GgufEdit = GgufModule::Edit;

/// Each expert becomes a tensor, which takes more memory than a small file needs to claim one.
constexpr u64 most_gguf_experts = 1'000'000;

/// A parameter that no file has.
class Constant final : public Input {
 public:
  explicit Constant(float value)
      : Input("(a constant)", {.kind = FileInfo::Kind::file, .size = sizeof value}),
        value_(value),
        tensor_{fmt::format("{}", value), DType::F32, {1}, this, 0, sizeof value} {}

  const StoredTensor& tensor() const { return tensor_; }

  void read(const Stripes& stripes, u8* out) const override {
    std::memcpy(out, reinterpret_cast<const u8*>(&value_) + stripes.offset, stripes.bytes());
  }
  void release(u64 /*offset*/, u64 /*length*/) const override {}
  void check_unchanged() const override {}

 private:
  float value_;
  StoredTensor tensor_;
};

bool has_llama_cpp_name(const StoredTensor* tensor) {
  return tensor->name == gguf_embedding || contains("." + tensor->name + ".", ".blk.");
}

/// A stored name, as the table knows it.
struct Match {
  const GgufModule* module;
  std::string name;  ///< The original's, without `.weight` or `.bias`.
  bool bias;

  std::string_view leaf() const { return bias ? ".bias" : ".weight"; }
};

std::optional<Match> match_name(const GgufArchitecture& architecture, std::string_view name) {
  const auto layer = split_at_number(name);
  const bool in_layer = layer && layer->before == "blk";
  if (in_layer) name = layer->after;
  const bool bias = name.ends_with(".bias");
  const auto stored = strip_suffix(name, bias ? ".bias" : ".weight");
  const auto& modules = in_layer ? architecture.in_layers : architecture.outer;
  const auto module = std::find_if(modules.rbegin(), modules.rend(),
                                   [&](const GgufModule& each) { return stored == each.stored; });
  if (module == modules.rend() || (bias && module->edit == GgufEdit::parameter))
    return std::nullopt;
  const std::string start = in_layer ? fmt::format("model.layers.{}.", layer->number) : "";
  return Match{&*module, start + std::string(module->original), bias};
}

/// Makes the original's tensors from the stored ones. Throws `Error` for one that does not fit.
class Restorer {
 public:
  explicit Restorer(const GgufSettings& settings) : settings_(settings) {}

  std::vector<OutputTensor> tensors;
  std::vector<const StoredTensor*> dropped;

  void add(OutputTensor tensor, const Match& match) {
    const GgufEdit edit = match.module->edit;
    const std::string name = match.name + std::string(match.leaf());
    const std::string stack_name = match.name + (match.bias ? "_bias" : "");
    switch (edit) {
      case GgufEdit::none: return keep(std::move(tensor), name);
      case GgufEdit::drop: return dropped.push_back(&tensor.first_codes());
      case GgufEdit::parameter: return keep(std::move(tensor), match.name);
      case GgufEdit::norm_plus_one:
        return keep(match.bias ? std::move(tensor) : less_one(std::move(tensor)), name);
      case GgufEdit::query_pairs:
      case GgufEdit::key_pairs:
        return keep(unpair_rows(std::move(tensor), match.bias, settings_.heads(edit)), name);
      case GgufEdit::each_expert: return add_each_expert(tensor, {name}, match.bias);
      case GgufEdit::each_gate_and_up:
        return add_each_expert(
            tensor, {name, std::string(name).replace(name.rfind("gate"), 4, "up")}, match.bias);
      case GgufEdit::turned_stack: return keep(turned(std::move(tensor), match.bias), stack_name);
      case GgufEdit::even_columns:
      case GgufEdit::odd_columns:
        return add_half(turned(std::move(tensor), match.bias), stack_name, edit);
    }
  }

  void finish() const {
    if (halves_.empty()) return;
    refuse(Code::missing_part, halves_.begin()->second.tensor,
           "it is one half of {}, and the other is missing", quote(halves_.begin()->first));
  }

 private:
  struct Half {
    OutputTensor tensor;
    GgufEdit columns;
  };

  template <class... Args>
  [[noreturn]] static void refuse(Code code, const OutputTensor& tensor,
                                  fmt::format_string<Args...> reason, Args&&... args) {
    fail(code, {tensor.location().file}, "{}, {}: {}", quote(tensor.name),
         tensor.first_codes().type_text(), fmt::format(reason, std::forward<Args>(args)...));
  }

  /// What every edit needs: values that the kernels can write, in the shape that is stored.
  static void require_rank(const OutputTensor& tensor, size_t rank) {
    const DType type = tensor.stored_dtype();
    if (!tensor.quantized() && (!is_dense_float(type) || type == DType::F64))
      refuse(Code::bad_layout, tensor, "the architecture needs F32, F16, BF16 or blocks here");
    if (tensor.shape.size() != rank || tensor.units() == 0 ||
        tensor.shape != tensor.first_codes().value_shape())
      refuse(Code::bad_layout, tensor, "the architecture needs a tensor of rank {} here", rank);
  }

  void keep(OutputTensor tensor, std::string name) {
    tensors.emplace_back(std::move(tensor)).name = std::move(name);
  }

  static OutputTensor less_one(OutputTensor tensor) {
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
  static OutputTensor unpair_rows(OutputTensor tensor, bool bias, u64 heads) {
    require_rank(tensor, bias ? 1 : 2);
    const u64 rows = tensor.shape.front();
    if (heads == 0 || rows % heads != 0 || rows / heads % 2 != 0) {
      refuse(Code::bad_layout, tensor, "its rows do not make {} of an even size",
             heads == 0 ? "a stated number of heads" : count_of(heads, "head"));
    }
    const u64 half = tensor.units() / 2;
    Recipe& recipe = tensor.segments.front().recipe;
    recipe.columns = tensor.units() / rows;
    recipe.matrices = 2;
    recipe.rows = rows / 2;
    recipe.matrix_pitch = recipe.codes().bytes / rows;
    recipe.pitch = 2 * recipe.matrix_pitch;
    if (!is_whole_blocks(recipe)) refuse(Code::bad_layout, tensor, "a bias cannot be in blocks");
    return interleave({slice_of(tensor, 0, {half}), slice_of(tensor, half, {half})}, half / heads,
                      tensor.name, tensor.shape);
  }

  static bool is_whole_blocks(const Recipe& recipe) {
    return !recipe.quantized() || recipe.columns % recipe.coding.block_values == 0;
  }

  /// Each expert's rows are divided equally among `patterns`.
  void add_each_expert(const OutputTensor& stack, const std::vector<std::string>& patterns,
                       bool bias) {
    require_rank(stack, bias ? 2 : 3);
    const u64 experts = stack.shape.front();
    if (tensors.size() + experts * patterns.size() > most_gguf_experts) {
      refuse(Code::limit_exceeded, stack, "its experts would pass the limit of {} tensors",
             with_commas(most_gguf_experts));
    }
    Shape shape(stack.shape.begin() + 1, stack.shape.end());
    if (shape.front() % patterns.size() != 0)
      refuse(Code::bad_layout, stack, "its rows do not make two equal halves");
    shape.front() /= patterns.size();
    for (u64 expert = 0, first = 0; expert < experts; ++expert) {
      for (std::string name : patterns) {
        keep(slice_of(stack, first, shape),
             name.replace(name.find('*'), 1, std::to_string(expert)));
        first += element_count(shape);
      }
    }
  }

  static OutputTensor turned(OutputTensor stack, bool bias) {
    require_rank(stack, bias ? 2 : 3);
    return bias ? std::move(stack) : transpose(std::move(stack));
  }

  void add_half(OutputTensor tensor, const std::string& name, GgufEdit columns) {
    const auto other = halves_.find(name);
    if (other == halves_.end()) {
      halves_.emplace(name, Half{std::move(tensor), columns});
      return;
    }
    if (other->second.columns == columns || other->second.tensor.shape != tensor.shape) {
      refuse(Code::bad_layout, tensor, "it does not go with {}, {}",
             quote(other->second.tensor.name), other->second.tensor.first_codes().type_text());
    }
    Shape shape = tensor.shape;
    shape.back() *= 2;
    std::vector<OutputTensor> both{std::move(other->second.tensor), std::move(tensor)};
    if (columns == GgufEdit::even_columns) std::swap(both[0], both[1]);
    halves_.erase(other);
    tensors.push_back(interleave(std::move(both), 1, name, std::move(shape)));
  }

  const GgufSettings& settings_;
  std::map<std::string, Half> halves_;  // By the name of the whole, until the other half comes.
};

class GgufModel {
 public:
  GgufModel(Recognition& found, const WeightSet& weights)
      : found_(found), weights_(weights), settings_(weights) {}

  /// Returns what is wrong. Unless all of that is allowed, it has changed nothing.
  std::vector<Finding> restore(const Policy& policy) {
    const std::string& name = weights_.gguf->architecture;
    const auto& table = gguf_architectures();
    const auto architecture = std::ranges::find(table, name, &GgufArchitecture::name);
    const bool known = architecture != table.end();
    if (!weights_.has_original) {
      if (std::ranges::none_of(weights_.tensors, has_llama_cpp_name)) return {};
      return foreign(
          fmt::format("it has llama.cpp's tensor names, which transformers does not "
                      "load; {}",
                      known ? "pass --like ORIGINAL, the folder or hf:// name of the "
                              "model that it was made from"
                            : unknown_architecture()));
    }
    if (!known) return foreign(unknown_architecture());
    // Selection goes by the restored names, and could not leave out a weight that has none.
    if (!found_.refused.empty()) {
      for (Finding& finding : found_.findings) finding.location.tensor.clear();
      return {};
    }

    std::vector<Match> matches;
    std::vector<std::string> strangers;
    for (const OutputTensor& tensor : found_.tensors) {
      if (auto match = match_name(*architecture, tensor.name)) {
        matches.push_back(std::move(*match));
      } else {
        strangers.push_back(quote(tensor.name));
      }
    }
    if (!strangers.empty()) {
      return foreign(fmt::format("--like knows no place in a {} model for {}", quote(name),
                                 first_few(strangers)));
    }
    std::vector<Finding> faults = settings_.find_mismatches(*architecture);
    if (faults.empty() || (policy.allows(Code::like_mismatch) && !faults.front().firm))
      replace_tensors(matches);
    return faults;
  }

 private:
  void replace_tensors(const std::vector<Match>& matches) {
    Restorer restorer(settings_);
    for (size_t i = 0; i < matches.size(); ++i) restorer.add(found_.tensors[i], matches[i]);
    restorer.finish();
    found_.tensors = std::move(restorer.tensors);
    found_.dropped.insert(found_.dropped.end(), restorer.dropped.begin(), restorer.dropped.end());
  }

  std::string unknown_architecture() const {
    std::vector<std::string> names;
    for (const GgufArchitecture& each : gguf_architectures()) names.emplace_back(each.name);
    const std::string& name = weights_.gguf->architecture;
    return fmt::format("its architecture is {}, and --like knows only {}",
                       name.empty() ? "not stated" : quote(name), join(names));
  }

  std::vector<Finding> foreign(const std::string& reason) const {
    return {make_finding(Code::foreign_names, {weights_.shards.front().file->path()},
                         "{}; --allow foreign-names keeps the stored names and rows", reason)};
  }

  Recognition& found_;
  const WeightSet& weights_;
  GgufSettings settings_;
};

}  // namespace

void restore_original_tensors(Recognition& found, const WeightSet& weights, const Policy& policy) {
  std::vector<Finding> reasons;
  try {
    reasons = GgufModel(found, weights).restore(policy);
  } catch (const Error& error) {
    reasons = {error.finding()};
  }
  std::ranges::move(reasons, std::back_inserter(found.findings));
  std::ranges::move(find_name_clashes(found.tensors), std::back_inserter(found.findings));
}

bool gguf_prefers_f16(const WeightSet& weights) {
  const auto has = [&](DType dtype) {
    return std::ranges::count(weights.tensors, dtype, &StoredTensor::dtype) > 0;
  };
  return weights.config.dtype() != DType::BF16 && has(DType::F16) && !has(DType::BF16);
}

}  // namespace unquant
