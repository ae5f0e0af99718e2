#include "model/conformance.h"

#include <algorithm>
#include <map>
#include <set>

#include "architecture/names.h"

namespace unquant {
namespace {

using Action = ConversionStep::Action;
using Axes = std::vector<WantedTensor::Axis>;
using Sources = std::vector<std::vector<const OutputTensor*>>;

/// Remembers the places of one layer's experts. They are nearly all of a large model's tensors, and
/// the rules would give the same answer for each.
class PlaceFinder {
 public:
  explicit PlaceFinder(const Schema& schema) : schema_(schema) {}

  std::optional<Schema::Place> of(std::string_view name) {
    for (const auto& [split, place] : stacked_) {
      const size_t fixed = split.before.size() + split.after.size() + 2;
      if (name.size() > fixed && name.ends_with(split.after) && name.starts_with(split.before) &&
          is_number_in_dots(name.substr(split.before.size(), name.size() - fixed + 2)))
        return place;
    }
    const auto place = schema_.place_of(name);
    if (place && place->converter && place->converter->does(Action::stack)) {
      constexpr size_t most_remembered = 8;
      if (stacked_.size() == most_remembered) stacked_.pop_back();
      if (const auto split = split_at_last_number(name)) stacked_.emplace_front(*split, *place);
    }
    return place;
  }

 private:
  static bool is_number_in_dots(std::string_view text) {
    return text.front() == '.' && text.back() == '.' && is_digits(text.substr(1, text.size() - 2));
  }

  const Schema& schema_;
  std::deque<std::pair<NumberedName, Schema::Place>> stacked_;
};

std::optional<size_t> axis_place(i64 axis, size_t rank) {
  const i64 place = axis < 0 ? axis + static_cast<i64>(rank) : axis;
  return place >= 0 && place < static_cast<i64>(rank) ? std::optional<size_t>(place) : std::nullopt;
}

/// The axes of `wanted` that `shape` contradicts, or all of them if its rank is another.
std::optional<Causes> disagreement(const Shape& shape, const Axes& wanted) {
  std::optional<Causes> causes;
  if (shape.size() != wanted.size()) causes.emplace();
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (shape.size() != wanted.size() || wanted[i].length.value_or(shape[i]) != shape[i])
      causes = causes.value_or(Causes()) | wanted[i].causes;
  }
  return causes;
}

std::string axes_text(const Axes& axes) {
  std::vector<std::string> lengths;
  for (const auto& axis : axes) lengths.push_back(axis.length ? std::to_string(*axis.length) : "?");
  return fmt::format("[{}]", join(lengths));
}

/// The shape that each source must have, found by undoing the converter's steps.
std::optional<Axes> stored_axes(const Schema& schema, const WantedTensor& first,
                                const RenamingRule& converter, const Sources& sources) {
  std::optional<Axes> axes = first.shape;
  for (auto step = converter.steps.rbegin(); axes && step != converter.steps.rend(); ++step) {
    const auto at = axis_place(step->axis, axes->size());
    const auto other = axis_place(step->other_axis, axes->size());
    if (!at || !other || step->action == Action::unknown) return std::nullopt;
    auto& [length, causes] = (*axes)[*at];
    if (step->action == Action::cut) {
      length = 0;
      for (const std::string& name : converter.targets_beside(first.name)) {
        const WantedTensor* target = schema.find(name);
        if (!target || !target->shape || target->shape->size() != axes->size()) return std::nullopt;
        const WantedTensor::Axis& part = (*target->shape)[*at];
        length = length && part.length ? std::optional(*length + *part.length) : std::nullopt;
        causes |= part.causes;
      }
    } else if (step->action == Action::join) {
      // Only a gate and an up projection are known to be equal parts.
      const bool is_pair = converter.does(Action::stack) && length.value_or(1) % 2 == 0;
      length = is_pair && sources.size() == 2 ? std::optional(*length / 2) : std::nullopt;
    } else if (step->action == Action::transpose ||
               (step->action == Action::orient && disagreement(sources[0][0]->shape, *axes))) {
      std::swap((*axes)[*at], (*axes)[*other]);
    }
  }
  return axes;
}

bool is_judged_in_full(const std::optional<Axes>& axes) {
  return axes && std::ranges::all_of(*axes, [](auto& axis) { return axis.length.has_value(); });
}

}  // namespace

Conformance::Conformance(const Schema& schema, std::span<const OutputTensor> tensors)
    : schema_(schema), fillings_(schema.tensors.size()), is_present_(schema.tensors.size()) {
  PlaceFinder places(schema);
  for (const OutputTensor& tensor : tensors) {
    if (const auto place = places.of(tensor.name)) {
      add(tensor, *place);
    } else {
      unplaced_.push_back(&tensor);
    }
  }
}

void Conformance::add(const OutputTensor& tensor, const Schema::Place& place) {
  Filling& filling = fillings_[place.tensor];
  if (filling.sources.empty()) {
    filling = {place.converter, Sources(place.converter ? place.converter->source_count() : 1)};
    is_present_[place.tensor] = true;
    if (place.converter) {
      for (const WantedTensor* target : schema_.targets_of(place))
        is_present_[*schema_.position(target->name)] = true;
    }
  }
  if (filling.converter == place.converter) filling.sources[place.source].push_back(&tensor);
}

void Conformance::excuse(std::string_view name) {
  if (const auto place = schema_.place_of(name)) is_present_[place->tensor] = true;
}

bool Conformance::covers(std::string_view start) const {
  return std::ranges::any_of(fillings_, [&](const Filling& filling) {
    return std::ranges::any_of(filling.sources, [&](const auto& source) {
      return !source.empty() && source.front()->name.starts_with(start);
    });
  });
}

Coverage Conformance::coverage() const {
  Coverage coverage{
      .library = schema_.library, .class_name = schema_.class_name, .unplaced = unplaced_.size()};
  for (size_t i = 0; i < fillings_.size(); ++i) {
    const auto& [converter, sources] = fillings_[i];
    const WantedTensor& wanted = schema_.tensors[i];
    const bool in_full =
        is_judged_in_full(wanted.shape) && !(converter && converter->does(Action::unknown));
    for (const auto& source : sources)
      (in_full ? coverage.judged : coverage.named) += source.size();
  }
  return coverage;
}

Embeddings Conformance::embeddings() const {
  using enum WantedTensor::Role;
  Embeddings found;
  std::set<size_t> ties;
  for (size_t i = 0; i < fillings_.size(); ++i) {
    const WantedTensor& wanted = schema_.tensors[i];
    if (fillings_[i].sources.empty() || fillings_[i].converter || wanted.layer ||
        (wanted.role != linear && wanted.role != embedding) || schema_.token_axis(wanted) != 0)
      continue;
    (wanted.role == linear ? found.heads : found.inputs).push_back(*fillings_[i].sources[0][0]);
    ties.insert(wanted.tie);
  }
  found.are_tied = found.heads.size() == 1 && found.inputs.size() == 1 && ties.size() == 1;
  return found;
}

/// Words the faults of a model so that each cause is named once, however many tensors it affects.
class Conformance::Report {
 public:
  explicit Report(const Conformance& model)
      : model_(model), schema_(model.schema_), has_tensors_(schema_.layers.size()) {}

  void check_settings() {
    for (const auto& [reason, causes] : schema_.refusals) {
      const std::string stated = causes_text(causes);
      findings.push_back(make_finding(Code::bad_setting, {}, "{}{}; correct the config", reason,
                                      stated.empty() ? "" : ", and " + stated));
    }
  }

  void check_shapes() {
    for (size_t i = 0; i < schema_.tensors.size(); ++i) {
      const auto& [converter, sources] = model_.fillings_[i];
      const WantedTensor& wanted = schema_.tensors[i];
      if (sources.empty()) continue;
      if (!converter) {
        for (const OutputTensor* tensor : sources.front()) compare(*tensor, wanted.shape);
      } else if (converter->does(Action::stack)) {
        check_stack(wanted, *converter, sources);
      } else {
        check_converted(wanted, *converter, sources);
      }
    }
    for (const Mismatch& mismatch : mismatches_) report(mismatch);
  }

  void check_presence(bool may_lack_head) {
    const auto& tensors = schema_.tensors;
    std::vector<bool> is_filled(tensors.size());
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (!model_.is_present_[i]) continue;
      is_filled[tensors[i].tie] = true;
      for (auto layer = tensors[i].layer; layer; layer = schema_.layers[*layer].outer)
        has_tensors_[*layer] = true;
    }

    const std::string body = schema_.prefix + '.';
    const bool has_body = std::ranges::any_of(
        tensors, [&](const WantedTensor& tensor) { return tensor.name.starts_with(body); });
    std::map<size_t, std::set<u64>> absent_layers;
    std::map<std::optional<size_t>, std::vector<const WantedTensor*>> lacking;
    for (const WantedTensor& tensor : tensors) {
      const bool is_head = (has_body && !tensor.name.starts_with(body)) || is_pooler(tensor);
      if (!tensor.is_required || is_filled[tensor.tie] || (may_lack_head && is_head)) continue;
      is_filled[tensor.tie] = true;
      if (const WantedLayer* layer = outermost_absent_layer(tensor)) {
        absent_layers[layer->list].insert(layer->number);
      } else {
        lacking[tensor.layer ? std::optional(schema_.layers[*tensor.layer].list) : std::nullopt]
            .push_back(&tensor);
      }
    }
    for (const auto& [list, numbers] : absent_layers) report_layers(list, numbers);
    for (const auto& [list, absent] : lacking) {
      if (list) {
        report_incomplete(*list, absent);
      } else {
        report_outer(absent);
      }
    }
  }

  /// Loaders pass over layers that the config does not count. That is meant only for those that
  /// predict further tokens, which the config mentions or which have tensors of their own.
  void check_surplus(const Json& config) {
    if (model_.unplaced_.empty()) return;
    const bool predicts_ahead = Dimensions(config).predicts_ahead();
    std::map<std::string_view, const WantedList*> lists;
    for (const WantedList& list : schema_.lists) lists.emplace(list.name, &list);

    struct Surplus {
      const OutputTensor* example = nullptr;
      u64 length = 0;
      bool is_usual = true;
    };
    std::map<const WantedList*, Surplus> found;
    for (const OutputTensor* tensor : model_.unplaced_) {
      if (predicts_ahead && !contains(tensor->name, "experts")) continue;
      const std::string name = schema_.renamed(tensor->name);
      for (auto split = split_at_number(name); split; split = split_at_next_number(name, *split)) {
        auto list = lists.find(split->before);
        if (list == lists.end())
          list = lists.find(fmt::format("{}.{}", schema_.prefix, split->before));
        if (list == lists.end() || !list->second->length || split->number < list->second->length)
          continue;
        if (predicts_ahead && !is_of_experts(*list->second)) break;
        Surplus& surplus = found.try_emplace(list->second, Surplus{tensor}).first->second;
        surplus.length = std::max(surplus.length, split->number + 1);
        surplus.is_usual = surplus.is_usual && !contains_any(split->after, {"eh_proj", "enorm"});
        break;
      }
    }
    for (const auto& [list, surplus] : found) {
      if (surplus.is_usual)
        findings.push_back(mild_if(!is_of_experts(*list), count_finding(*list, surplus.length)));
    }
  }

  std::vector<Finding> findings;

 private:
  struct Mismatch {
    const OutputTensor* tensor;
    Axes wanted;
    Causes causes;
    u64 others = 0;
  };

  static bool is_pooler(const WantedTensor& tensor) {
    return contains("." + tensor.name, ".pooler.");
  }
  static bool is_of_experts(const WantedList& list) {
    return last_component(list.name) == "experts";
  }

  std::string causes_text(const Causes& causes) const {
    std::vector<std::string> texts;
    for (const Setting* setting : schema_.settings(causes)) texts.push_back(setting->text);
    constexpr size_t most = 4;
    texts.resize(std::min(texts.size(), most));
    return join(texts, " and ");
  }

  /// "hidden_size is 64", or else what stands in for the config.
  std::string stated_text(const Causes& causes) const {
    const std::string stated = causes_text(causes);
    return stated.empty() ? "the class is " + schema_.class_name : stated;
  }

  void compare(const OutputTensor& tensor, const std::optional<Axes>& wanted) {
    const auto causes = wanted ? disagreement(tensor.shape, *wanted) : std::nullopt;
    if (!causes) return;
    const auto alike = std::ranges::find_if(mismatches_, [&](const Mismatch& earlier) {
      return earlier.causes == *causes || (earlier.causes & *causes).any();
    });
    if (alike == mismatches_.end()) return mismatches_.push_back({&tensor, *wanted, *causes});
    ++alike->others;
  }

  void report(const Mismatch& mismatch) {
    const auto& [tensor, wanted, causes, others] = mismatch;
    const auto settings = schema_.settings(causes);
    const bool is_expert_count = settings.size() == 1 && counts_experts(settings.front()->key);
    if (is_expert_count && has_reported(Code::expert_count)) return;
    findings.push_back(make_finding(
        is_expert_count ? Code::expert_count : Code::config_shape, tensor->location(),
        "{}, so {} should be {}, but it is {}{}; loaders refuse that, so use the config that "
        "belongs to these weights",
        stated_text(causes), quote(tensor->name), axes_text(wanted), shape_text(tensor->shape),
        others == 0 ? "" : fmt::format(", and {} more disagree", others)));
  }

  bool has_reported(Code code) const {
    return std::ranges::count(findings, code, &Finding::code) > 0;
  }

  void check_converted(const WantedTensor& wanted, const RenamingRule& converter,
                       const Sources& sources) {
    const auto is_empty = [](const auto& source) { return source.empty(); };
    const OutputTensor& first = *std::ranges::find_if_not(sources, is_empty)->front();
    const auto join_step =
        std::ranges::find(converter.steps, Action::join, &ConversionStep::action);
    if (converter.steps.size() != 1 || join_step == converter.steps.end()) {
      if (sources.size() == 1) compare(first, stored_axes(schema_, wanted, converter, sources));
      return;
    }

    const auto at = wanted.shape ? axis_place(join_step->axis, wanted.shape->size()) : std::nullopt;
    if (!at) return;
    Axes axes = *wanted.shape;
    const WantedTensor::Axis whole = std::exchange(axes[*at], {});
    u64 total = 0;
    for (const auto& source : sources) {
      for (const OutputTensor* part : source) {
        compare(*part, axes);
        if (*at < part->shape.size()) total += part->shape[*at];
      }
    }
    if (whole.length.value_or(total) == total || !mismatches_.empty() ||
        has_reported(Code::config_shape))
      return;
    findings.push_back(make_finding(
        Code::config_shape, first.location(),
        "{}, so {} and the tensors that loaders join to it should add up to {}, but they make {}; "
        "restore any that is missing, or use the config that belongs to these weights",
        stated_text(whole.causes), quote(first.name), *whole.length, total));
  }

  void check_stack(const WantedTensor& wanted, const RenamingRule& converter,
                   const Sources& sources) {
    const auto& fullest = std::ranges::max(sources, {}, &Sources::value_type::size);
    const NumberedName example =
        split_at_last_number(fullest.front()->name).value_or(NumberedName{});
    const Location block{"", std::string(example.before)};
    if (block.tensor == last_faulty_block_) return;

    std::optional<Axes> axes = stored_axes(schema_, wanted, converter, sources);
    const WantedTensor::Axis count = axes && !axes->empty() ? axes->front() : WantedTensor::Axis{};
    const auto is_whole = [&](const auto& source) {
      return source.size() == count.length.value_or(fullest.size());
    };
    if (std::ranges::all_of(sources, is_whole)) {
      if (axes && !axes->empty()) axes->erase(axes->begin());
      for (const auto& source : sources) {
        for (const OutputTensor* tensor : source) compare(*tensor, axes);
      }
      return;
    }

    last_faulty_block_ = block.tensor;
    u64 stored = 0;
    for (const OutputTensor* tensor : fullest)
      stored = std::max(stored, last_number(tensor->name) + 1);
    const auto& sparsest = std::ranges::min(sources, {}, &Sources::value_type::size);
    if (sparsest.size() == stored) {
      if (!has_reported(Code::expert_count))
        findings.push_back(count_finding({block.tensor, count.length, count.causes}, stored));
      return;
    }
    std::set<u64> numbers;
    for (const OutputTensor* tensor : sparsest) numbers.insert(last_number(tensor->name));
    u64 absent = 0;
    while (numbers.contains(absent)) ++absent;
    const auto member =
        sparsest.empty() ? std::nullopt : split_at_last_number(sparsest.front()->name);
    findings.push_back(make_finding(
        Code::missing_expert, block, "the experts lack {}, so loaders fail; save the model again",
        member ? quote(fmt::format("{}.{}.{}", block.tensor, absent, member->after))
               : "a tensor that goes with " + quote(fullest.front()->name)));
  }

  const WantedLayer* outermost_absent_layer(const WantedTensor& tensor) const {
    const WantedLayer* found = nullptr;
    for (auto layer = tensor.layer; layer; layer = schema_.layers[*layer].outer) {
      if (!has_tensors_[*layer]) found = &schema_.layers[*layer];
    }
    return found;
  }

  Finding count_finding(const WantedList& list, u64 stored) const {
    const bool are_experts = is_of_experts(list);
    return make_finding(are_experts ? Code::expert_count : Code::layer_count, {"", list.name},
                        "{}, but {} has {}, so loaders fill some at random or leave some out; "
                        "restore the missing ones, or correct the config",
                        stated_text(list.causes), quote(list.name),
                        count_of(stored, are_experts ? "expert" : "layer"));
  }

  void report_layers(size_t place, const std::set<u64>& absent) {
    const WantedList& list = schema_.lists[place];
    u64 stored = 0;
    for (size_t i = 0; i < schema_.layers.size(); ++i) {
      if (has_tensors_[i] && schema_.layers[i].list == place)
        stored = std::max(stored, schema_.layers[i].number + 1);
    }
    if (*absent.begin() >= stored) return findings.push_back(count_finding(list, stored));
    std::vector<std::string> names;
    names.reserve(absent.size());
    for (const u64 number : absent) names.push_back(quote(fmt::format("{}.{}", list.name, number)));
    findings.push_back(make_finding(
        is_of_experts(list) ? Code::missing_expert : Code::missing_layer, {"", list.name},
        "{}, but there is no tensor of {}, which loaders fill at random; save the model again",
        stated_text(list.causes), first_few(names)));
  }

  Finding absence_finding(Code code, std::string where,
                          std::span<const WantedTensor* const> absent) const {
    std::vector<std::string> names;
    Causes shared = absent.front()->causes;
    for (const WantedTensor* tensor : absent) {
      names.push_back(quote(tensor->name));
      shared &= tensor->causes;
    }
    const std::string stated = causes_text(shared);
    return make_finding(
        code, {"", std::move(where)},
        "the weights lack {}, which a {} has{} and loaders fill at random; save the "
        "model again{}",
        first_few(names), schema_.class_name, stated.empty() ? "" : " if " + stated + ",",
        stated.empty() ? "" : ", or correct the config");
  }

  void report_incomplete(size_t place, std::span<const WantedTensor* const> absent) {
    const WantedList& list = schema_.lists[place];
    const u64 number = schema_.layers[*absent.front()->layer].number;
    findings.push_back(
        absence_finding(is_of_experts(list) ? Code::missing_expert : Code::incomplete_layer,
                        fmt::format("{}.{}", list.name, number), absent));
  }

  void report_outer(std::vector<const WantedTensor*> absent) {
    const auto head = std::ranges::find_if(absent, [&](const WantedTensor* tensor) {
      return tensor->role == WantedTensor::Role::linear && schema_.token_axis(*tensor) == 0;
    });
    if (head != absent.end()) {
      findings.push_back(
          make_finding(Code::missing_lm_head, {},
                       "tie_word_embeddings is false, but there is no {}, so "
                       "loaders fill it at random; save the head, or tie the embeddings",
                       quote((*head)->name)));
      absent.erase(head);
    }
    if (absent.empty()) return;
    // Many encoders are saved without the pooler, which only classifiers use.
    const bool only_pooler =
        std::ranges::all_of(absent, [](auto* each) { return is_pooler(*each); });
    findings.push_back(
        mild_if(only_pooler, absence_finding(Code::missing_weight, absent.front()->name, absent)));
  }

  const Conformance& model_;
  const Schema& schema_;
  std::vector<bool> has_tensors_;  // For each of the schema's layers.
  std::vector<Mismatch> mismatches_;
  std::string last_faulty_block_;
};

std::vector<Finding> Conformance::findings(const Json& config, bool may_lack_head) const {
  Report report(*this);
  report.check_settings();
  report.check_shapes();
  report.check_presence(may_lack_head);
  report.check_surplus(config);
  return std::move(report.findings);
}

}  // namespace unquant
