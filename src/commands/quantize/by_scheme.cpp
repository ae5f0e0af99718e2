#include "commands/quantize/by_scheme.h"

#include <algorithm>

#include "checkpoint/config.h"
#include "checkpoint/file_names.h"

namespace unquant::encode {
namespace {

bool has_power_scales(const OutputTensor& tensor, const Description& about) {
  const auto is_so = [&](const Segment& segment) {
    const Parameter* scales = segment.recipe.find(Role::scale);
    return scales && (scales->dtype == DType::F8_E8M0 || about.word("scale_fmt") == "ue8m0" ||
                      segment.recipe.scale_rule == ScaleRule::power_of_two);
  };
  return !tensor.adapted() && std::ranges::all_of(tensor.segments, is_so);
}

class SchemeEdit final : public PlanEdit {
 public:
  SchemeEdit(const ModelSet& set, const NamedScheme& scheme, const LayerChoice& choice,
             SchemeContents& contents)
      : set_(set), scheme_(scheme), choice_(choice), contents_(contents) {}

  std::vector<u64> edit_views(const ModelSet& set, ViewList& views) override {
    std::vector<u64> bundles;
    auto next = &set == &set_ ? choice_.chosen.begin() : choice_.chosen.end();
    for (View view : std::exchange(views, {})) {
      const size_t first = views.size();
      for (; next != choice_.chosen.end() && next->dense == view.tensor; ++next)
        add_weight(*next, view.output.dtype, views, bundles);
      if (views.size() > first) continue;
      // A cast finds NaN and infinity, so floats go through one even to their own type.
      const DType dtype = view.output.dtype;
      if (is_output_type(dtype) && !is_clipping_bound(*view.tensor)) view.verbatim = false;
      views.push_back(view);
      bundles.push_back(view.bytes());
      count_tensor(contents_.summary.dense, view.bytes());
    }
    for (auto& [family, members] : contents_.siblings) {
      for (Encoding* member : members) member->siblings = members;
    }
    return bundles;
  }

  std::string edit_config(const Path& name, std::string text) const override {
    if (!scheme_.config || name != set_.weights->folder / "config.json") return text;
    if (loads_as_bf16()) {
      // With no type stated, transformers would take that of the first tensor.
      const Json config = Json::parse(std::move(text), name.string());
      text = unquant::edit_config(config, {DType::BF16, false, {}});
      if (config["dtype"].is_null() && config["torch_dtype"].is_null())
        text = Json::parse(std::move(text), name.string()).with("dtype", R"("bfloat16")");
    }
    std::string indented;
    for (const char c : scheme_.config(choice_.settings))
      indented += c == '\n' ? "\n  " : std::string(1, c);
    return Json::parse(std::move(text), name.string()).with("quantization_config", indented);
  }

 private:
  bool loads_as_bf16() const { return scheme_.loads_as_bf16 && !choice_.settings.has_stacks; }

  void add_weight(const ChosenWeight& chosen, DType dtype, ViewList& views,
                  std::vector<u64>& bundles) {
    const OutputTensor& dense = *chosen.dense;
    const NewWeight shape{chosen.module,
                          chosen.rows,
                          chosen.columns,
                          dtype == DType::F64 ? DType::F32 : dtype,
                          has_power_scales(dense, *set_.description),
                          chosen.stacked};
    auto [recipe, scheme] = scheme_.lay_out(shape, choice_.settings, contents_.parts);
    with_output_type(
        loads_as_bf16() ? DType::BF16 : shape.dtype,
        [&scheme = scheme]<class Type>(Type) { scheme.overflow = float_of(Type::overflow); });
    recipe.transposed = chosen.is_transposed;
    Segment& segment = contents_.segments.emplace_back(Segment{std::move(recipe)});
    segment.offset = chosen.offset;
    if (chosen.stride > 0) {
      segment.run = chosen.rows;
      segment.stride = chosen.stride;
    }

    Encoding& weight = contents_.weights.emplace_back(
        Encoding{chosen.stacked ? dense.name : chosen.module + ".weight",
                 {{&segment, &dense}},
                 reading_type(dense, DType::F32),
                 ScaleMode::fresh,
                 scheme});
    weight.has_reference = false;
    contents_.weight_sets.push_back(set_.weights);
    if (weight.global_scale()) contents_.siblings[chosen.family].push_back(&weight);

    const size_t first = views.size();
    u64 bytes = 0;
    for (const StoredTensor* part : segment.recipe.parts) {
      views.push_back({&contents_.stored.emplace_back(*part),
                       {part->dtype},
                       true,
                       gets_new_bytes(weight, *part) ? &weight : nullptr});
      bundles.push_back(part->bytes);
      bytes += part->bytes;
    }
    bundles[first] = bytes;
    count_tensor(contents_.summary.encoded[segment.recipe.format], bytes);
  }

  const ModelSet& set_;
  const NamedScheme& scheme_;
  const LayerChoice& choice_;
  SchemeContents& contents_;
};

/// The source may have a tensor of its own under a name that the scheme gives to a scale.
void refuse_clashes(const Plan& plan) {
  NameTable names;
  for (const PlannedFile& file : plan.files) {
    for (const View& view : file.tensors) {
      if (names.insert(view.tensor->name).second) continue;
      fail(Code::name_clash, {"", view.tensor->name},
           "{} is a tensor of the source, and a name that the scheme needs; leave it out with "
           "--exclude",
           quote(view.tensor->name));
    }
  }
}

/// The other modules of a sentence-transformers model lie in subfolders, and stay dense.
const ModelSet& language_model_of(const Model& model) {
  const auto is_at_top = [](const ModelSet& set) {
    return is_main_set(*set.weights) && set.weights->folder.empty();
  };
  if (model.checkpoint.side_files.has("modules.json") &&
      std::ranges::count_if(model.sets, is_at_top) == 1)
    return *std::ranges::find_if(model.sets, is_at_top);
  return main_set_of(model);
}

void check_side_files(const Checkpoint& source, const WeightSet& weights, Findings& findings) {
  if (!source.side_files.has(weights.folder / "config.json")) {
    fail(Code::bad_config, {source.root.string()}, "{}",
         weights.is_adapter()
             ? "it is an adapter; give its base as the source, and this as --adapter"
             : "loaders learn of the scheme from config.json, and none comes with these weights; "
               "give the folder that has both, or first convert them with --like BASE");
  }
  if (source.side_files.has(adapter_config_name)) {
    findings.add(
        Code::unmerged_weights, {(source.root / adapter_config_name).string()},
        "an adapter lies beside the weights, and transformers cannot apply it once they are "
        "quantized; to merge it, pass --adapter {}",
        shell_path(source.root.string()));
  }
}

/// Other quantizers take a list of layers to exclude, and mean by that what --keep does here.
void check_excluded_weights(const ModelSet& set, Findings& findings) {
  const auto lost = std::ranges::find_if(set.left_out, [&](const OutputTensor& tensor) {
    const WantedTensor* wanted = set.schema ? set.schema->target_of(tensor.name) : nullptr;
    return wanted && wanted->is_required && &set.schema->tensors[wanted->tie] == wanted;
  });
  if (lost == set.left_out.end()) return;
  findings.add(
      make_finding(Code::missing_weight, lost->location(),
                   "{} is left out of the model, so loaders fill it at random; to leave a layer "
                   "unquantized, use --keep",
                   quote(lost->name)),
      Severity::warning);
}

}  // namespace

void check_destination_for(const NamedScheme& scheme, const Path& destination) {
  const bool is_one_file = has_shard_extension(destination.native());
  if (is_one_file == (scheme.target == NamedScheme::Target::one_file)) return;
  fail(Code::usage, {destination.string()}, "{} {}", scheme.name,
       is_one_file ? "is stated in a config, for which one file has no room; give a folder as DEST"
                   : "is for one file; give a DEST that ends in .safetensors");
}

Plan plan_by_scheme(const Model& model, const NamedScheme& scheme, bool searches,
                    const std::vector<std::string>& kept, const OutputOptions& options,
                    SchemeContents& contents, Findings& findings) {
  const ModelSet& set = scheme.config ? language_model_of(model) : main_set_of(model);
  if (scheme.config) check_side_files(model.checkpoint, *set.weights, findings);
  check_excluded_weights(set, findings);
  Globs globs(kept);
  LayerChoice choice = choose_layers(set, scheme, globs, findings);
  globs.report_unused("--keep", Code::unused_glob, findings);
  choice.settings.searches = searches;
  if (choice.has_experts && !scheme.expert_fault.empty()) {
    findings.add(Code::loader_fault, {},
                 "the experts are written as vLLM reads them, but in {} transformers {}; for "
                 "transformers, use fp8 or an integer scheme, or convert the result back",
                 scheme.name, scheme.expert_fault);
  }
  if (scheme.replaces_layers && set.description->has(&Architecture::has_own_linear)) {
    findings.add(Code::loader_fault, {},
                 "on a GPU, transformers silently drops the FP8 scales of a {} model, unless it is "
                 "loaded with dequantize=True; for transformers, use an integer scheme",
                 quote(set.description->model_type));
  }

  SchemeEdit edit(set, scheme, choice, contents);
  Plan plan = make_plan(model, options, findings, &edit);
  plan.encodes = true;
  if (model.sets.size() == 1) refuse_clashes(plan);
  contents.dense_matrices = std::move(choice.dense);
  return plan;
}

}  // namespace unquant::encode
