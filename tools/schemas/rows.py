"""The rows of the table. docs/schemas.md describes what each kind holds."""

import collections
import dataclasses
import inspect
import re
from collections.abc import Iterable
from typing import Any

import diffusers
import torch
import transformers
from library import OPTIONAL, TIES, LibraryTracer, new_config
from objects import KINDS, SELF, fields_of, kinds_of
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import core_model_loading as loading
from transformers.activations import ACT2FN
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.pytorch_utils import Conv1D
from values import (
    ABSENT,
    RECURRENCES,
    Branch,
    Choice,
    Config,
    Formula,
    Guards,
    Instance,
    Items,
    Loop,
    Record,
    Spread,
    Tensor,
    formula,
    free_indexes,
    is_a,
    is_unknown,
    lower,
    nested,
    unknown,
)

Statement = list[Any]
Row = dict[str, Any]

ROLES = {nn.Linear: "linear", Conv1D: "conv1d", nn.Embedding: "embedding"}

ANY_KIND = "".join(KINDS.values())

# Rope types that have no function in the common table, since models rename or compute them.
OTHER_ROPE_TYPES = ("axial", "default", "mrope", "su", "xdrope")

# Published models lack these, and run as they should.
TRAINING_ONLY = ("num_batches_tracked", "masked_spec_embed")


class Program:
    """Turns traced modules into statements, and notes which other rows those need."""

    def __init__(self) -> None:
        self.needs: set[Any] = set()
        self.open_modules: list[Instance] = []

    def members(self, module: Instance) -> list[Statement]:
        if module.mount and module.mount.is_intact:
            cls = module.mount.model_class
            self.needs.add(cls)
            return [["model", cls.__name__, module.mount.config]]
        if module.cls is None:
            return [UNKNOWN_MODEL]
        if module in self.open_modules:
            return []
        self.open_modules.append(module)
        statements = self.loader_rules(module) if issubclass(module.cls, PreTrainedModel) else []
        role = next((role for cls, role in ROLES.items() if issubclass(module.cls, cls)), "")
        for name, value in module.entries.items():
            statements += self.member(name, value, role if name == "weight" else "")
        statements += guarded(
            (guards, self.member(lower(pair[0]), pair[1], ""))
            for guards, pair in module.named.entries
            if isinstance(pair, tuple)
        )
        numbered = guarded(
            (guards, self.member(None, item, "")) for guards, item in module.numbered.entries
        )
        self.open_modules.pop()
        return statements + (numbered if holds_tensors(numbered) else [])

    def member(self, name: Any, value: Any, role: str) -> list[Statement]:
        """A member without a name takes the next number, even if it has no tensors."""
        match value:
            case Choice():
                yes, no = (self.member(name, each, role) for each in (value.yes, value.no))
                return branches(value.condition, yes, no)
            case Tensor(is_stored=True):
                role = "spare" if name in TRAINING_ONLY else role
                return [["tensor", name, lower(value.shape), *([role] if role else [])]]
            case Instance() if value.cls is None or issubclass(value.cls, nn.Module):
                inner = self.members(value)
                return [["module", name, inner]] if name is None or holds_tensors(inner) else []
            case Spread():
                return [["for", formula("index", -1), formula("len", value.items), [NO_MODULE]]]
        return [NO_MODULE] if name is None else []

    def loader_rules(self, model: Instance) -> list[Statement]:
        statements: list[Statement] = []
        for name in (model.cls.__name__, model.cls.config_class.model_type):
            if name and get_checkpoint_conversion_mapping(name) is not None:
                self.needs.add(name)
                statements.append(["renaming", name])
                break
        statements += rules(model.entries.get(TIES), "tie")
        for patterns in model.entries.get(OPTIONAL, ()):
            statements += rules(patterns, "optional")
        return statements


NO_MODULE: Statement = ["module", None, []]
UNKNOWN_MODEL: Statement = ["model", "", None]


def rules(value: Any, kind: str) -> list[Statement]:
    """The entries of a dict of ties, or of a list of optional names."""
    match value:
        case Choice():
            return branches(value.condition, rules(value.yes, kind), rules(value.no, kind))
        case Record():
            return [
                statement
                for target, source in value.entries.items()
                for statement in tie(target, source)
            ]
        case Items():
            return guarded((guards, [[kind, lower(name)]]) for guards, name in value.entries)
        case tuple():
            return [[kind, lower(pattern)] for pattern in value]
    # Rules that cannot be followed may excuse any tensor.
    return [["optional", ""]] if isinstance(value, Formula) and value is not ABSENT else []


def tie(target: str, source: Any) -> list[Statement]:
    if isinstance(source, Choice):
        return branches(source.condition, tie(target, source.yes), tie(target, source.no))
    return [] if source is ABSENT else [["tie", target, lower(source)]]


def holds_tensors(statements: list[Statement]) -> bool:
    return any(
        each[0] in ("tensor", "model")
        or any(holds_tensors(part) for part in each if isinstance(part, list))
        for each in statements
    )


def branches(condition: Formula, yes: list[Statement], no: list[Statement]) -> list[Statement]:
    return yes if yes == no else [["if", condition, yes, no]]


def guarded(entries: Iterable[tuple[Guards, list[Statement]]]) -> list[Statement]:
    statements = []
    for guard, inner in nested(entry for entry in entries if entry[1]):
        if guard is None:
            statements += inner
        elif isinstance(guard, Loop):
            statements.append(["for", guard.index, lower(guard.count), guarded(inner)])
        else:
            sides = [guarded(inner), []]
            statements += branches(guard.condition, *(sides if guard.holds else reversed(sides)))
    return statements


def has_turns(loop: Loop) -> Branch:
    return Branch(formula("<", 0, loop.count), True)


def refusals(tracer: LibraryTracer) -> list[Statement]:
    """Those that depend on the config, and on nothing unknown."""
    reasons: dict[Guards, str] = {}
    for guards, reason in tracer.refusals:
        conditions = [guard.condition for guard in guards if isinstance(guard, Branch)]
        counts = [lower(guard.count) for guard in guards if isinstance(guard, Loop)]
        used = frozenset[Formula]().union(*map(free_indexes, conditions + counts))
        if conditions and not any(map(is_unknown, conditions)):
            # What is the same in every turn of a loop need only be checked if there is a turn.
            needed = tuple(
                g if isinstance(g, Branch) or g.index in used else has_turns(g) for g in guards
            )
            reasons.setdefault(needed, reason)
    return guarded((guards, [["refuse", reason]]) for guards, reason in reasons.items())


def model_row(cls: Any) -> tuple[Row, set[Any]]:
    tracer, program = LibraryTracer(), Program()
    model = tracer.construct(cls, [Config((), SELF, cls.config_class)], Record(()))
    row = {
        "config": cls.config_class.__name__,
        "prefix": cls.base_model_prefix,
        "input": cls.main_input_name,
        "members": refusals(tracer) + program.members(model),
    }
    return row, program.needs


def diffusers_rows(cls: Any) -> dict[str, Row]:
    """Such a class has no config class: the keys of the file are its constructor's arguments."""
    name = f"diffusers.{cls.__name__}"
    tracer, config = LibraryTracer(), Config((), SELF, None)
    defaults = {
        key: ABSENT if parameter.default is parameter.empty else parameter.default
        for key, parameter in inspect.signature(cls).parameters.items()
    }
    model = tracer.new_instance(cls)
    model.entries["config"] = config
    arguments = Record((), {key: formula("field", SELF, key, ANY_KIND) for key in defaults})
    tracer.call(tracer.attribute(model, "__init__"), [], arguments)
    fields = {key: [ANY_KIND, lower(tracer.adopt(value))] for key, value in defaults.items()}
    members = refusals(tracer) + Program().members(model)
    return {
        f"config {name}": {"fields": fields},
        f"model {name}": {"config": name, "members": members},
    }


def default_of(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return ABSENT if field.default is dataclasses.MISSING else field.default


def config_row(cls: Any) -> Row:
    tracer = LibraryTracer()
    config = new_config(tracer, cls)
    built = Config((), SELF, cls)
    computed = {name: lower(value) for name, value in config.entries.items()}
    for validator in getattr(cls, "__class_validators__", []):
        is_own = validator is not getattr(PreTrainedConfig, validator.__name__, None)
        if is_own or (validator.__name__ == "validate_layer_type" and "layer_types" in computed):
            tracer.call(validator, [built])
    checks = refusals(tracer)
    for name, member in inspect.getmembers_static(cls):
        if type(member) is property and not hasattr(PreTrainedConfig, name):
            computed[name] = lower(tracer.call(member.fget, [built]))

    fields = {
        name: [kinds_of(cls, name), lower(tracer.adopt(default_of(field)))]
        for name, field in fields_of(cls).items()
        if name not in fields_of(PreTrainedConfig) or name == "is_encoder_decoder"
    }
    return {
        "type": cls.model_type,
        "fields": fields,
        "aliases": cls.attribute_map,
        "computed": computed,
        "parts": list(cls.sub_configs),
        "checks": checks,
    }


def operation_of(step: Any) -> list[Any]:
    """What one step of a converter does to shapes."""
    match step:
        case loading.MergeModulelist(dim=0):
            return ["stack"]
        case loading.Concatenate():
            return ["join", step.dim]
        case loading.Chunk(num_shards_attribute=None) | loading.Split():
            return ["cut", step.dim]
        case loading.Transpose():
            return ["orient" if step.check_dims else "transpose", step.dim0, step.dim1]
        case loading.PermuteForRope() | loading.Interleave():
            return ["reorder"]
    return ["unknown"]


def is_by_pattern(transform: Any) -> bool:
    return type(transform).rename_source_key is loading.WeightTransform.rename_source_key


def rule_of(transform: Any) -> Row:
    """Where code does the renaming, the rule gives a name that no model has."""
    sources = transform.compiled_sources
    rule = {
        "pattern": sources.pattern,
        "groups": [sources.groupindex[f"g{i}"] for i in range(len(transform.source_patterns))],
        "targets": transform.target_patterns if is_by_pattern(transform) else ["?"],
    }
    if isinstance(transform, loading.WeightConverter):
        rule["steps"] = [operation_of(step) for step in transform.operations]
    return rule


def renaming_row(name: str) -> Row:
    transforms = get_checkpoint_conversion_mapping(name)
    # Later rules may rename a target again, so only its last word tells which tensors it may fill.
    last_words = {
        re.findall(r"[A-Za-z_]\w*|^", target)[-1]
        for transform in transforms
        if not is_by_pattern(transform)
        for target in transform.target_patterns
    }
    return {"rules": [rule_of(each) for each in transforms], "optional": sorted(last_words)}


def about_row() -> Row:
    """The libraries' releases, and the words that transformers takes in any config."""
    return {
        "transformers": transformers.__version__,
        "diffusers": diffusers.__version__,
        "activations": sorted(ACT2FN),
        "dtypes": sorted(
            name for name, each in vars(torch).items() if isinstance(each, torch.dtype)
        ),
        "ropes": {name: [] for name in OTHER_ROPE_TYPES}
        | {name: rope_keys(name) for name in ROPE_INIT_FUNCTIONS},
    }


def rope_keys(rope_type: str) -> list[str]:
    """The settings that a rope type cannot do without, found by leaving each out in turn."""
    sample = {"factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    sample |= dict.fromkeys(["short_factor", "long_factor"], [1.0] * 64)  # type: ignore[arg-type]

    def is_needed(key: str) -> bool:
        rest = {name: value for name, value in sample.items() if name != key}
        try:
            transformers.LlamaConfig(rope_parameters={"rope_type": rope_type, **rest})
        except KeyError:
            return True
        return False

    return sorted(filter(is_needed, sample))


def arguments_of(value: Formula) -> tuple[Any, ...]:
    if not is_a(value, "carried"):
        return value.arguments
    return (value.arguments[0], *RECURRENCES.get(value, (unknown(), unknown())))


def encoded(row: Row) -> Row:
    """Spells a row's formulas as JSON. One that is used again is listed once, under "shared"."""
    uses: collections.Counter[Formula] = collections.Counter()
    indexes: dict[Formula, int] = {}
    places: dict[Formula, int] = {}
    shared: list[Any] = []

    def count(value: Any) -> None:
        if isinstance(value, Formula):
            uses[value] += 1
            is_spelled = uses[value] == 1 or is_a(value, "attribute", "field")
            value = arguments_of(value) if is_spelled else ()
        if isinstance(value, dict | list | tuple):
            for each in value.values() if isinstance(value, dict) else value:
                count(each)

    def spell(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: spell(each) for key, each in value.items()}
        if isinstance(value, list):
            return [spell(each) for each in value]
        if not isinstance(value, Formula):
            return value
        if is_a(value, "index"):
            return ["index", indexes.setdefault(value, len(indexes))]
        if is_a(value, "attribute", "field"):
            owner, name = value.arguments[:2]
            return [".", spell(name), *([] if owner is SELF else [spell(owner)])]
        if not value.arguments or value.operation == "given" or uses[value] == 1:
            return [value.operation, *map(spell, arguments_of(value))]
        if value not in places:
            places[value] = len(shared)
            shared.append(None)  # A carried variable refers to its own place.
            shared[places[value]] = [value.operation, *map(spell, arguments_of(value))]
        # One that depends on no loop need be computed only once.
        return ["again" if free_indexes(value) else "once", places[value]]

    count(row)
    return {key: value for key, value in (spell(row) | {"shared": shared}).items() if value != []}
