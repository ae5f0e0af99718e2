#include "schema/schema.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "schema/formulas.h"
#include "schema/table.h"

namespace unquant {
namespace {

/// The module whose members are being listed.
struct OpenModule {
  std::string path;  ///< It ends in a dot, unless it is the model itself.
  std::optional<size_t> layer{};
  std::optional<u64> next_number = 0;
  std::optional<size_t> list{};
};

/// The branches and loops around a statement.
struct Circumstances {
  bool are_certain = true;
  Causes causes{};
  std::optional<Causes> loop{};  ///< The causes of the count, while this module runs a loop.
};

std::string_view kinds_text(std::string_view kinds) {
  if (contains(kinds, "f")) return contains(kinds, "i") ? "a number" : "a number with a point";
  if (contains(kinds, "i")) return "a whole number";
  if (contains(kinds, "b")) return "true or false";
  if (contains(kinds, "s")) return "text";
  return contains(kinds, "l") ? "a list" : "an object";
}

}  // namespace

/// Runs the statements of a model's row, and of the rows that it mounts.
class SchemaBuilder {
 public:
  // A healthy model stores most of what it wants, and a tensor takes some tens of steps.
  SchemaBuilder(Schema& schema, size_t stored_tensors)
      : schema_(schema),
        evaluator_(500'000 + 100 * stored_tensors),
        most_tensors_(20'000 + 2 * stored_tensors) {}

  /// Returns false if the class does not take a config of this type.
  bool build(const Json& row, const Json& file) {
    const std::string_view config_class = row["config"].string();
    const std::string_view type = file["model_type"].string();
    if (schema_row("config", config_class)["type"].string() != type &&
        schema_row("type", type)["config"].string() != config_class)
      return false;
    const Value config = evaluator_.new_config(config_class, evaluator_.values.from(file));
    if (!config.config()) return false;
    schema_.prefix = row["prefix"].string();
    schema_.main_input = row["input"].string();
    check_config(config, "");
    OpenModule model{""};
    mount(row, config, model, {});
    for (const Json& rule : schema_row("renaming", "legacy")["rules"].items())
      schema_.legacy_renamings_.emplace_back(rule, std::nullopt, "");
    for (const Tie& tie : ties_) bind(tie);
    for (WantedTensor& tensor : schema_.tensors) tensor.tie = first_of_tie(tensor.tie);
    for (const std::string_view pattern : optional_) excuse(pattern);
    keep_settings(file);
    return true;
  }

 private:
  struct Tie {
    std::string module;
    std::string_view target;
    std::string_view source;
  };

  void check_config(const Value& config, const std::string& path) {
    ConfigObject* object = config.config();
    constexpr size_t longest_path = 200;
    if (!object || path.size() > longest_path) return;
    const Json& row = *object->scope.row;
    const Dict& file = *object->file.dict();
    for (const auto& [key, about] : row["fields"].members()) {
      if (!file.json || !file.json->has(key) || file.changes.contains(key)) continue;
      const Value value = evaluator_.values.from((*file.json)[key]);
      const std::string_view kinds = about.items().front().string();
      if (!value.is_known() || kinds.find(static_cast<char>(value.kind)) != std::string::npos)
        continue;
      schema_.refusals.push_back({fmt::format("{}{} is {}, but must be {}", path, key,
                                              (*file.json)[key].text(), kinds_text(kinds))});
    }
    OpenModule none{""};
    run(row["checks"], object->scope, none, {});
    for (const Json& part : row["parts"].items())
      check_config(evaluator_.attribute(config, part.string()),
                   fmt::format("{}{}.", path, part.string()));
  }

  void mount(const Json& row, const Value& config, OpenModule& module,
             const Circumstances& around) {
    // A config can nest a model in itself without end.
    constexpr size_t longest_path = 400;
    if (row.is_null() || !config.config() || module.path.size() > longest_path)
      return lose_track(module);
    RowScope scope{&row, config.config()};
    run(row["members"], scope, module, around);
  }

  /// After something unknown, the numbers of the modules that follow it in a list are unknown.
  void lose_track(OpenModule& module) {
    schema_.is_complete = false;
    module.next_number.reset();
  }

  void run(const Json& statements, RowScope& scope, OpenModule& module,
           const Circumstances& around) {
    for (const Json& statement : statements.items()) {
      if (schema_.tensors.size() > most_tensors_) evaluator_.values.spend(UINT64_MAX);
      run(statement.items().front().string(), statement.items().subspan(1), scope, module, around);
    }
  }

  void run(std::string_view verb, std::span<const Json> words, RowScope& scope, OpenModule& module,
           const Circumstances& around) {
    const auto value = [&](size_t i) { return evaluator_.evaluate(words[i], scope); };
    if (verb == "tensor") {
      add_tensor(name_in(module, words[0], scope), value(1), words.back().string(), module, around);
    } else if (verb == "module") {
      add_module(name_in(module, words[0], scope), words, scope, module, around);
    } else if (verb == "if") {
      run_branches(value(0), words.subspan(1), scope, module, around);
    } else if (verb == "for") {
      const Value count = value(1);
      if (count.is(Value::Kind::null) && around.are_certain)
        add_refusal("a count is null", count.causes);
      Circumstances inside = around;
      inside.loop = count.causes;
      const auto turn = [&] { run(words[2], scope, module, inside); };
      if (!evaluator_.repeat(words[0], count, scope, turn) && builds(words[2])) lose_track(module);
    } else if (verb == "model") {
      const Value config = value(1);
      std::string_view name = words[0].string();
      if (name.starts_with("Auto") && config.config() && schema_row("model", name).is_null())
        name = model_class_for(name, config.config()->model_type());
      mount(schema_row("model", name), config, module, around);
    } else if (verb == "refuse" && around.are_certain) {
      add_refusal(
          fmt::format("{} refuses a config in which {}", schema_.library, words[0].string()),
          around.causes);
    } else if (verb == "renaming") {
      add_renamings(words[0].string(), module.path);
    } else if (verb == "tie") {
      ties_.push_back({module.path, words[0].string(), words[1].string()});
    } else if (verb == "optional") {
      optional_.push_back(words[0].string());
    }
  }

  /// Whether the statements do more than check the config.
  static bool builds(const Json& statements) {
    return contains_any(statements.source(), {R"(["module",)", R"(["tensor",)"});
  }

  void run_branches(const Value& condition, std::span<const Json> branches, RowScope& scope,
                    OpenModule& module, Circumstances around) {
    around.causes |= condition.causes;
    if (const auto holds = condition.truth())
      return run(branches[*holds ? 0 : 1], scope, module, around);
    around.are_certain = false;
    const auto before = module.next_number;
    run(branches[0], scope, module, around);
    const auto after = std::exchange(module.next_number, before);
    run(branches[1], scope, module, around);
    if (module.next_number != after) lose_track(module);
  }

  /// A member without a name takes the next number.
  std::optional<std::string> name_in(OpenModule& module, const Json& name, RowScope& scope) {
    if (name.is_null() && module.next_number)
      return fmt::format("{}{}", module.path, (*module.next_number)++);
    const Value text = evaluator_.evaluate(name, scope);
    if (text.is(Value::Kind::text)) return module.path + std::string(text.text());
    schema_.is_complete = false;
    return std::nullopt;
  }

  void add_module(const std::optional<std::string>& name, std::span<const Json> words,
                  RowScope& scope, OpenModule& owner, Circumstances around) {
    if (!name || !evaluator_.values.spend(1)) return;
    OpenModule module{*name + '.', owner.layer};
    if (words[0].is_null() && around.loop && !owner.path.empty()) {
      if (!owner.list) {
        owner.list = schema_.lists.size();
        schema_.lists.push_back({owner.path.substr(0, owner.path.size() - 1)});
      }
      schema_.lists[*owner.list].causes |= *around.loop;
      module.layer = schema_.layers.size();
      schema_.layers.push_back({*owner.list, owner.next_number.value_or(1) - 1, owner.layer});
    }
    around.loop.reset();
    run(words[1], scope, module, around);
    if (module.list) schema_.lists[*module.list].length = module.next_number;
  }

  void add_tensor(std::optional<std::string> name, const Value& shape, std::string_view role,
                  const OpenModule& module, const Circumstances& around) {
    using enum WantedTensor::Role;
    if (!name || schema_.find(*name)) return;
    const size_t place = schema_.tensors.size();
    WantedTensor& tensor = schema_.tensors.emplace_back(
        WantedTensor{.name = std::move(*name),
                     .role = role == "linear"      ? linear
                             : role == "conv1d"    ? conv1d
                             : role == "embedding" ? embedding
                                                   : other,
                     .is_required = around.are_certain && role != "spare",
                     .causes = around.causes,
                     .tie = place,
                     .layer = module.layer});
    schema_.places_.insert(tensor.name);
    schema_.has_conv1d_ |= tensor.role == conv1d;
    if (!around.are_certain || !shape.is(Value::Kind::list)) return;
    tensor.shape.emplace();
    for (const Value& axis : shape.items()) {
      if (axis.is(Value::Kind::null)) add_refusal("a size is null", axis.causes);
      const bool is_length = axis.whole() >= 0;
      tensor.shape->push_back({is_length ? std::optional<u64>(*axis.whole()) : std::nullopt,
                               axis.causes | shape.causes});
    }
  }

  void add_refusal(std::string reason, const Causes& causes) {
    if (std::ranges::count(schema_.refusals, reason, &Refusal::reason) == 0)
      schema_.refusals.push_back({std::move(reason), causes});
  }

  /// A model's rules also serve those inside it that have the same ones.
  void add_renamings(std::string_view name, const std::string& path) {
    for (const auto& [other, outer] : renamed_models_) {
      if (other == name && path.starts_with(outer)) return;
    }
    renamed_models_.emplace_back(name, path);

    std::optional<std::string> module;
    if (!path.empty()) {
      std::string_view rest = std::string_view(path).substr(0, path.size() - 1);
      if (rest.starts_with(schema_.prefix)) rest.remove_prefix(schema_.prefix.size());
      module = rest.substr(rest.starts_with('.') ? 1 : 0);
    }
    const Json& row = schema_row("renaming", name);
    for (const Json& rule : row["rules"].items()) {
      (rule.has("steps") ? schema_.converters_ : schema_.renamings_)
          .emplace_back(rule, module, schema_.prefix);
    }
    // Where code does the renaming, it is not known which stored names fill these tensors.
    for (const Json& pattern : row["optional"].items()) {
      schema_.is_complete = false;
      optional_.push_back(pattern.string());
    }
  }

  /// The tensors of a module that a name, or else a pattern, is for, in the order of their names.
  std::vector<size_t> matching(const std::string& module, std::string_view pattern) const {
    if (const auto place = schema_.places_.find(module, pattern)) return {*place};
    const Regex regex(pattern);
    std::vector<size_t> places;
    for (size_t i = 0; i < schema_.tensors.size(); ++i) {
      const std::string_view name = schema_.tensors[i].name;
      if (name.starts_with(module) && regex.matches_start(name.substr(module.size())) == true)
        places.push_back(i);
    }
    std::ranges::sort(places, {},
                      [&](size_t i) { return std::string_view(schema_.tensors[i].name); });
    return places;
  }

  size_t first_of_tie(size_t place) const {
    while (schema_.tensors[place].tie != place) place = schema_.tensors[place].tie;
    return place;
  }

  void bind(const Tie& tie) {
    const std::vector<size_t> sources = matching(tie.module, tie.source);
    const std::vector<size_t> targets = matching(tie.module, tie.target);
    for (size_t i = 0; i < targets.size(); ++i) {
      if (sources.empty()) {
        // The source may lie in a part of the model that is unknown.
        schema_.tensors[targets[i]].is_required = false;
      } else {
        schema_.tensors[first_of_tie(targets[i])].tie = first_of_tie(sources[i % sources.size()]);
      }
    }
  }

  void excuse(std::string_view pattern) {
    const Regex regex(pattern);
    for (WantedTensor& tensor : schema_.tensors)
      tensor.is_required = tensor.is_required && regex.search(tensor.name).empty();
  }

  void keep_settings(const Json& file) {
    for (const Setting& setting : evaluator_.values.settings()) {
      const bool is_of_text = setting.level == &file || setting.level == &file["text_config"];
      schema_.vocabulary_sizes_[schema_.settings_.size()] =
          is_of_text && setting.key == "vocab_size";
      schema_.settings_.push_back(setting);
    }
  }

  Schema& schema_;
  Evaluator evaluator_;
  size_t most_tensors_;
  std::vector<Tie> ties_;
  std::vector<std::string_view> optional_;
  std::vector<std::pair<std::string_view, std::string>> renamed_models_;
};

std::unique_ptr<const Schema> Schema::of(const Json& config, size_t stored_tensors) {
  auto schema = std::make_unique<Schema>();
  const auto classes = config["architectures"].items();
  const bool is_of_diffusers = classes.empty();
  schema->library = is_of_diffusers ? "diffusers" : "transformers";
  schema->class_name = (is_of_diffusers ? config["_class_name"] : classes.front()).string();
  const Json& row = schema_row("model", (is_of_diffusers ? "diffusers." : "") + schema->class_name);
  if (row.is_null() || config["auto_map"].is_set()) return nullptr;
  if (!SchemaBuilder(*schema, stored_tensors).build(row, config)) return nullptr;
  return schema;
}

const WantedTensor* Schema::find(std::string_view name) const {
  const auto place = places_.find(name);
  return place ? &tensors[*place] : nullptr;
}

const WantedTensor* Schema::target_of(std::string_view stored_name) const {
  const auto place = place_of(stored_name);
  return place ? &tensors[place->tensor] : nullptr;
}

const WantedTensor* Schema::plain_target_of(std::string_view stored_name) const {
  const auto place = place_of(stored_name);
  return place && !place->converter ? &tensors[place->tensor] : nullptr;
}

std::vector<const WantedTensor*> Schema::targets_of(const Place& place) const {
  const WantedTensor& first = tensors[place.tensor];
  if (!place.converter) return {&first};
  std::vector<const WantedTensor*> targets;
  for (const std::string& name : place.converter->targets_beside(first.name)) {
    if (const WantedTensor* target = find(name)) targets.push_back(target);
  }
  return targets;
}

std::string Schema::renamed(std::string_view stored_name) const {
  std::string name(stored_name);
  for (const RenamingRule& rule : renamings_) rule.apply(name);
  return name;
}

std::optional<Schema::Place> Schema::place_of(std::string_view stored_name) const {
  std::string name = renamed(stored_name);
  if (const auto place = place_after_renaming(name)) return place;
  // The legacy rules match no name that a model has today, so they can wait until here.
  bool is_legacy = false;
  for (const RenamingRule& rule : legacy_renamings_) is_legacy |= rule.apply(name).has_value();
  if (const auto place = is_legacy ? place_after_renaming(name) : std::nullopt) return place;
  const auto place = places_.find(stored_name);
  return place ? std::optional(Place{*place}) : std::nullopt;
}

/// A body saves its tensors without the prefix, and a model with a head loads those too.
std::optional<Schema::Place> Schema::place_after_renaming(std::string name) const {
  Place place{};
  for (const RenamingRule& rule : converters_) {
    if (const auto source = rule.apply(name)) {
      place = {0, &rule, *source};
      break;
    }
  }
  const std::string start = prefix + '.';
  auto found = name.starts_with(start) ? places_.find(std::string_view(name).substr(start.size()))
                                       : std::nullopt;
  if (!found) found = places_.find(start, name);
  if (!found) found = places_.find(name);
  if (!found) return std::nullopt;
  place.tensor = *found;
  return place;
}

std::vector<const Setting*> Schema::settings(const Causes& causes) const {
  std::vector<const Setting*> found;
  for (size_t i = 0; i < settings_.size(); ++i) {
    if (causes[i]) found.push_back(&settings_[i]);
  }
  return found;
}

std::optional<size_t> Schema::token_axis(const WantedTensor& tensor) const {
  for (size_t i = 0; tensor.shape && i < tensor.shape->size(); ++i) {
    if (((*tensor.shape)[i].causes & vocabulary_sizes_).any()) return i;
  }
  return std::nullopt;
}

}  // namespace unquant
