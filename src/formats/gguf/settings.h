// The settings that a GGUF file and the config of its original (--like) both state.
//
// The output takes that config. A similar model's would fit the tensors, and still compute
// something else, so every setting that both sides state must agree.
#pragma once

#include <vector>

#include "architecture/architecture.h"
#include "checkpoint/weight_set.h"

namespace unquant::gguf {

class GgufSettings {
 public:
  explicit GgufSettings(const WeightSet& weights)
      : weights_(weights), keys_(weights.keys), config_(weights.config.model) {}

  std::vector<Finding> find_mismatches(const GgufLayout& layout) const;

  /// The number of query heads or of key heads; 0 if neither side states it.
  u64 heads(Rule::Edit of) const;

 private:
  std::string full(std::string_view ending) const;
  const char* heads_key(Rule::Edit of) const;
  std::optional<i64> integer(std::string_view ending) const;
  std::optional<double> number(std::string_view ending) const;

  Finding mismatch(std::string_view key, const Json& stated, const std::string& in_gguf) const;
  void compare(std::string_view key, const Json& stated, std::optional<double> value,
               std::string_view what, std::vector<Finding>& found) const;
  void compare_sizes(std::vector<Finding>& found) const;
  void compare_rope(std::vector<Finding>& found) const;

  const WeightSet& weights_;
  const ModelKeys& keys_;
  const Json& config_;
};

}  // namespace unquant::gguf
