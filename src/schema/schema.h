// The tensors that a model's loader wants for one config.json, and where it puts a stored one.
#pragma once

#include <deque>
#include <memory>

#include "base/name_table.h"
#include "schema/renaming.h"
#include "schema/values.h"

namespace unquant {

struct WantedTensor {
  /// The class of the module whose `weight` it is. Routers and heads are linear too.
  enum class Role : u8 { other, linear, conv1d, embedding };

  struct Axis {
    std::optional<u64> length;
    Causes causes;
  };

  std::string name;  ///< As the model in memory has it, and so as peft names it.
  Role role = Role::other;
  std::optional<std::vector<Axis>> shape{};
  bool is_required = false;       ///< False if the loader does without it, or if that is unknown.
  Causes causes{};                ///< The settings that make the model have it.
  size_t tie = 0;                 ///< Tied tensors have the same number, which is the place of one.
  std::optional<size_t> layer{};  ///< The innermost of `Schema::layers` that it is in.
};

/// A list of modules that a loop builds: layers, or experts.
struct WantedList {
  std::string name;
  std::optional<u64> length{};
  Causes causes{};
};

struct WantedLayer {
  size_t list;
  u64 number;
  std::optional<size_t> outer;
};

/// A config that transformers raises an error for.
struct Refusal {
  std::string reason;
  Causes causes{};
};

class Schema {
 public:
  /// Null for an unknown class, for custom code, and if the class is not one of the config's type.
  /// The work is bounded by the number of stored tensors.
  static std::unique_ptr<const Schema> of(const Json& config, size_t stored_tensors);

  /// Where the loader puts a stored tensor.
  struct Place {
    size_t tensor;  ///< In `tensors`. If a converter fills several, the first of them.
    const RenamingRule* converter = nullptr;
    size_t source = 0;  ///< Which of the converter's sources it is.
  };
  std::optional<Place> place_of(std::string_view stored_name) const;

  /// The tensor that a stored one goes into, or the first of several. Null if it has no place.
  const WantedTensor* target_of(std::string_view stored_name) const;

  /// Like `target_of`, but also null if the loader stacks, cuts or otherwise rearranges it.
  const WantedTensor* plain_target_of(std::string_view stored_name) const;

  /// The tensors that a stored one in this place goes into.
  std::vector<const WantedTensor*> targets_of(const Place& place) const;

  /// The tensor of exactly this name in memory, or null.
  const WantedTensor* find(std::string_view name) const;
  std::optional<size_t> position(std::string_view name) const { return places_.find(name); }

  /// What the loader renames a stored name to, whether or not the model has a place for that.
  std::string renamed(std::string_view stored_name) const;

  /// The settings that the causes stand for.
  std::vector<const Setting*> settings(const Causes& causes) const;

  /// The axis, if any, that has an entry for each token of the text model.
  std::optional<size_t> token_axis(const WantedTensor& tensor) const;

  bool has_conv1d() const { return has_conv1d_; }

  std::string_view library;  ///< transformers or diffusers.
  std::string class_name;
  std::string main_input;  ///< Such as `input_ids` or `pixel_values`.
  std::string prefix;      ///< The member that holds the model's body, as opposed to its head.
  std::deque<WantedTensor> tensors;
  std::vector<WantedList> lists;
  std::vector<WantedLayer> layers;
  std::vector<Refusal> refusals;
  bool is_complete = true;  ///< False if parts of the model are unknown.

 private:
  friend class SchemaBuilder;

  std::optional<Place> place_after_renaming(std::string name) const;

  NameTable places_;
  std::vector<RenamingRule> renamings_;
  std::vector<RenamingRule> legacy_renamings_;
  std::vector<RenamingRule> converters_;
  std::vector<Setting> settings_;
  Causes vocabulary_sizes_;
  bool has_conv1d_ = false;
};

}  // namespace unquant
