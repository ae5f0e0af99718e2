// A family is all that unquant knows about one format, or about one producer that writes several.
//
// Each is one file in families/ and one row of the table in meson.build. The rest of the program
// loops over that table and names none of them. Every member is optional.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "base/finding.h"
#include "base/text.h"
#include "kernels/encode/alphabet.h"

namespace unquant {

class Description;
class SideFiles;
class Weight;
struct LayerSpec;
struct OutputTensor;
struct Recipe;
struct Recognition;
struct Scope;
struct StoredTensor;
struct WeightSet;

/// A JSON file beside the model's config, in which a quantizer keeps its settings.
struct SettingsFile {
  std::string_view name;
  std::string_view section{};  ///< The key that holds the settings, if not the top level.
  bool overrides_config = true;
  Names telltale_keys{};  ///< Keys that identify the file when `--config` names it.
};

/// A key of `__metadata__` that describes only the quantization. It may end in `*`.
struct MetadataKey {
  std::string_view pattern;
  std::string_view beside{};  ///< A key that must be there too, for a name that is a common word.
};

/// The keys of a quantization config that a family knows; config_keys.h says why.
struct ConfigKeys {
  struct Values {
    Names keys;
    Names choices;  ///< In lower case, with `*` for any text. Other values are refused.
  };

  Names read{};
  Names tables{};    ///< Keys that are read, and whose members the user has named.
  Names harmless{};  ///< Ignored, with all that they contain. These may have a `*`.
  Names refused{};
  std::vector<Values> values{};
};

/// Below, P is a module and X a weight's dense name, such as P.weight.
struct Family {
  std::string_view name{};     ///< With `summary`, for `--help` and the man page.
  std::string_view summary{};  ///< Empty for a family that decodes nothing.

  // What the format leaves in a checkpoint. Conversion removes all of this.
  Names methods{};      ///< Values of `quant_method`, which may end in `*`.
  Names method_keys{};  ///< Settings that imply the first method, where none is stated.
  ConfigKeys keys{};
  std::vector<SettingsFile> settings_files{};
  Names model_keys{};  ///< Keys of the model's own config, outside its quantization.
  std::vector<MetadataKey> metadata_keys{};
  Names codes{};            ///< P.NAME holds the packed codes of P.weight.
  Names code_suffixes{};    ///< X + SUFFIX holds those of X.
  Names parts{};            ///< P.NAME is of use only to a quantized P.weight.
  Names part_suffixes{};    ///< X + SUFFIX is of use only to a quantized X.
  Names input_scalings{};   ///< Endings of parts that act at run time, and so may never be dropped.
  Names run_time_extras{};  ///< P.NAME is of no use once the weights are dense.

  Names assumptions{};           ///< What `--assume` takes for it, as KEY=VALUE.
  bool self_describing = false;  ///< Its loaders need no config to know that it is quantized.

  /// Whether a value of `__metadata__` is its own, where no list can give the keys.
  bool (*is_own_metadata)(std::string_view value,
                          const std::map<std::string, std::string, std::less<>>& metadata) =
      nullptr;

  // The hooks, in the order in which they are called.

  /// Fits the side files that --like has brought to a set of a self-contained container.
  void (*fit_original)(WeightSet&, SideFiles&, Findings&) = nullptr;

  /// Adds what its config keys and metadata say of the whole set.
  void (*describe)(Description&, Findings&) = nullptr;

  /// Why the description rules out decoding the set; empty if it does not.
  std::string (*refusal)(const Description&) = nullptr;

  /// A hint for prefetching: how many leading bytes of a tensor the hooks below will read.
  u64 (*bytes_inspected)(const Description&, const StoredTensor&) = nullptr;

  /// Like `bytes_inspected`, for the tensor's trailing bytes.
  u64 (*last_bytes_inspected)(const Description&, const StoredTensor&) = nullptr;

  /// Adds to the `LayerSpec` what the family's config or metadata says of one module.
  void (*describe_layer)(const Scope&, std::string_view module, LayerSpec&) = nullptr;

  /// Like `describe_layer`, for an NVFP4 weight. It runs after every family's `describe_layer`.
  void (*describe_nvfp4)(const Scope&, LayerSpec&) = nullptr;

  /// Recognisers see each unclaimed tensor, and ignore it unless it holds their codes. With
  /// `--no-detect`, only `recognize_first` (the user's flags) and `recognize_last` run.
  void (*recognize_first)(Weight&) = nullptr;
  void (*recognize)(Weight&) = nullptr;

  /// Takes up its own optional parts of a weight that another family has recognised.
  void (*amend)(Weight&, std::string_view module) = nullptr;

  /// For unclaimed tensors that the lists above cannot judge by name: the weight that one is a part
  /// of, and whether one is a run-time extra.
  std::optional<std::string> (*owner_of)(const Scope&, const StoredTensor&) = nullptr;
  bool (*is_run_time_extra)(const Scope&, const StoredTensor&) = nullptr;

  /// Whether a quantization part beside a dense weight is a dummy that changes no value.
  bool (*is_placeholder)(const Scope&, const StoredTensor&) = nullptr;

  void (*recognize_last)(Weight&) = nullptr;

  /// Looks over the set at the end, with the weights that its `recognize_last` has found.
  void (*review)(const Scope&, std::span<const OutputTensor>, std::vector<Finding>&) = nullptr;

  /// Gives a model with weights of this family the names and shapes that its dense class loads.
  void (*rearrange)(const Description&, Recognition&) = nullptr;

  /// Why the dense model class would not load what this family has decoded; else empty.
  std::string_view (*why_foreign)(const Description&) = nullptr;

  /// Like `rearrange`, but last of all, and for every set whatever its weights.
  void (*restore)(const Description&, Recognition&, const Policy&) = nullptr;

  /// The codes that `quantize` may give one of its weights. Without it, none is written.
  encode::Alphabet (*alphabet)(const Description&, const Recipe&) = nullptr;
};

std::span<const Family> families();

/// The lists of all families together.
struct Vocabulary {
  Names settings_files;
  Names model_keys;
  Names codes;
  Names code_suffixes;
  std::unordered_set<std::string_view> parts;
  Names part_suffixes;
  Names input_scalings;
  std::unordered_set<std::string_view> run_time_extras;
  Names assumptions;
};

const Vocabulary& vocabulary();

}  // namespace unquant
