"""What Python's operators do with traced values: attributes, items, arithmetic and comparisons."""

import dataclasses
import functools
import inspect
import operator
import types
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from huggingface_hub.dataclasses import type_validator
from paths import Path, may_be_absent, negation
from torch import nn
from values import (
    ABSENT,
    SCALARS,
    Choice,
    Config,
    Formula,
    Instance,
    Items,
    Range,
    Record,
    Spread,
    Tensor,
    UnsupportedError,
    arithmetic,
    formula,
    is_a,
    is_data,
    is_plain,
    is_unknown,
    lower,
    unknown,
)

OPERATORS: dict[str, Any] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "==": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
}

# The kinds of value that the operation "is" tells apart, each by one letter.
KINDS = {type(None): "n", bool: "b", int: "i", float: "f", str: "s", list: "l", dict: "d"}
KIND_OF_ABSENT, KIND_OF_CONFIG = "a", "c"

# A test for a key of a larger table would spell out all of its keys.
MOST_LISTED_KEYS = 300

SELF = formula("config")  # The config that a row is given.
FILE = formula("file")  # In a config's row, the JSON object that it is made from.


@dataclass(eq=False)
class Method:
    """`function` is a function, or the name of a method of a list, a dict or a tensor."""

    function: Any
    owner: Any


@dataclass(eq=False)
class Super:
    after: type
    owner: Any


@dataclass(eq=False)
class LayerConfigs:
    """`config.per_layer_config`."""

    config: Any


@dataclass(eq=False)
class ConfigClass:
    """The config class of a `model_type` that is a formula."""

    model_type: Any


@functools.cache
def fields_of(config_class: type) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(config_class)}


@functools.cache
def kinds_of(config_class: type, name: str) -> str:
    """The kinds of JSON value that a config class lets a field have."""
    annotation = fields_of(config_class)[name].type
    # Not every text, list or dict need be right, so for those the annotation's words decide too.
    words: dict[type, list[str]] = {
        str: ["Literal"],
        list: ["tuple"],
        dict: ["Config", "Rope", "dict"],
    }

    def allows(cls: type) -> bool:
        try:
            type_validator(name, cls(), annotation)
        except TypeError:
            return any(word in str(annotation) for word in words.get(cls, []))
        return True

    is_strict = name in getattr(config_class, "__validators__", {})
    return "".join(kind for cls, kind in KINDS.items() if not is_strict or allows(cls))


def possible_kinds(value: Formula) -> set[str]:
    present = {*KINDS.values(), KIND_OF_CONFIG}
    if value.operation == "field":
        return {*value.arguments[2], KIND_OF_CONFIG}
    if value.operation in ("//", "/", "-", "len", "int", "index", "ceil"):
        return set("if")
    return present if value.operation in ("given", "+", "*") else {*present, KIND_OF_ABSENT}


def class_member(cls: type, name: str, after: type | None = None) -> Any:
    classes = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
    return next((vars(each)[name] for each in classes if name in vars(each)), ABSENT)


def given(config_class: type, name: str) -> Formula:
    """A field as the constructor gets it: from the file, or else its default."""
    return formula("given", name) if name in fields_of(config_class) else ABSENT


class Objects(Path):
    def call(self, function: Any, arguments: list[Any], keywords: Record | None = None) -> Any:
        raise NotImplementedError

    def refuse(self, reason: str) -> None:
        raise NotImplementedError

    def adopt(self, value: Any) -> Any:
        """Copies a container of the library, so that traced code can change it."""
        if isinstance(value, set | frozenset):
            value = sorted(value, key=str)
        if isinstance(value, list):
            return self.new_items(map(self.adopt, value))
        if type(value) is dict:
            return Record(self.guards, {key: self.adopt(item) for key, item in value.items()})
        return tuple(map(self.adopt, value)) if isinstance(value, tuple) else value

    def otherwise(self, value: Any, default: Any) -> Any:
        """The result of a lookup, or `default` if it found nothing."""

        def pick(each: Any) -> Any:
            if each is ABSENT:
                return default
            if not is_a(each, "item", "attribute", "if", "else"):
                return each
            if is_plain(default) or isinstance(default, Formula):
                return formula("else", each, default)
            return self.either(self.is_kind(each, KIND_OF_ABSENT), lambda: default, lambda: each)

        return self.each(value, pick)

    def is_kind(self, value: Any, kinds: str) -> Any:
        def test(each: Any) -> Any:
            if each is ABSENT:
                return KIND_OF_ABSENT in kinds
            if isinstance(each, Config):
                # A sub-config may be null.
                is_part = is_a(each.base, "attribute")
                return formula("is", each.base, kinds) if is_part else KIND_OF_CONFIG in kinds
            if isinstance(each, Formula):
                return formula("is", each, kinds) if set(kinds) & possible_kinds(each) else False
            stands_for = {Items: list, tuple: list, Range: list, Record: dict}
            return KINDS.get(stands_for.get(type(each), type(each)), "?") in kinds

        return self.each(value, test)

    # Attributes

    def attribute(self, owner: Any, name: str) -> Any:
        return self.each(owner, lambda each: self.narrowed(self.attribute_of_one(each, name)))

    def attribute_of_one(self, owner: Any, name: str) -> Any:
        match owner:
            case Config():
                return self.setting(owner, name)
            case Instance() if name in owner.entries:
                member = class_member(owner.cls, name) if owner.cls else ABSENT
                own = owner.entries[name]
                return own if member is ABSENT else self.otherwise(own, self.bound(member, owner))
            case Instance() if owner.cls is None:
                return unknown()
            case Instance():
                if name == "__class__":
                    return owner.cls
                return self.bound(class_member(owner.cls, name), owner)
            case Super():
                return self.bound(class_member(owner.owner.cls, name, owner.after), owner.owner)
            case Formula():
                return formula("attribute", owner, name)
            case Tensor():
                return {"shape": owner.shape, "data": owner, "T": Tensor(unknown())}.get(
                    name, unknown()
                )
            case Items() | Record() | Range():
                return ABSENT
        return self.adopt(getattr(owner, name, ABSENT))

    def bound(self, member: Any, owner: Any) -> Any:
        if isinstance(member, functools.cached_property):
            return self.call(member.func, [owner])
        if isinstance(member, property):
            is_of_class = type(member).__name__ == "classproperty"
            return self.call(member.fget, [owner.cls if is_of_class else owner])
        if isinstance(member, staticmethod):
            return member.__func__
        if isinstance(member, classmethod):
            return Method(member.__func__, owner.cls)
        is_function = isinstance(member, types.FunctionType | types.WrapperDescriptorType)
        return Method(member, owner) if is_function else self.adopt(member)

    def setting(self, config: Config, name: str) -> Any:
        cls = config.cls
        name = cls.attribute_map.get(name, name) if cls else name
        if name in config.entries:
            return config.entries[name]
        if name.endswith("_implementation"):
            return "eager"  # Each implementation has the same weights.
        if name == "per_layer_config":
            return LayerConfigs(config)
        if name == "num_labels":
            return formula("attribute", SELF if config.arguments else config, name)
        if cls is None:
            return formula("attribute", config, name)
        if name == "__class__":
            return cls
        member = ABSENT if name in fields_of(cls) else class_member(cls, name)
        if config.arguments and member is ABSENT:
            return self.otherwise(given(cls, name), self.item(config.arguments, name))
        if type(member) is property and not config.arguments:
            return formula("attribute", config, name)
        if member is not ABSENT:
            return self.bound(member, config)
        if name not in cls.sub_configs:
            if name in fields_of(cls):
                return formula("field", config.base, name, kinds_of(cls, name))
            return formula("attribute", config.base, name)
        part_class = cls.sub_configs[name]
        known_class = part_class if dataclasses.is_dataclass(part_class) else None
        part = Config(config.made_under, formula("attribute", config.base, name), known_class)
        return config.parts.setdefault(name, part)

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        if not isinstance(owner, Config | Instance):
            return
        if isinstance(owner, Config):
            if name.startswith("_") and name.endswith(("_implementation", "_internal")):
                return
            name = owner.cls.attribute_map.get(name, name) if owner.cls else name
        member = class_member(owner.cls, name) if owner.cls else ABSENT
        is_ours = name in ("num_labels", "per_layer_config")
        if isinstance(member, property) and not is_ours:
            if member.fset:
                self.call(member.fset, [owner, value])
            return
        if isinstance(owner, Instance):
            old = owner.entries.get(name, ABSENT)
            if not (is_data(old) and is_data(value)):
                self.note_change(owner)
        else:
            needs_old = self.since(owner.made_under) and name != "per_layer_config"
            old = self.setting(owner, name) if needs_old else ABSENT
        self.store(owner, name, old, value)

    def note_change(self, module: Instance) -> None:
        raise NotImplementedError

    # Items

    def length(self, value: Any) -> Any:
        def of_one(each: Any) -> Any:
            if (items := self.fixed(each)) is not None:
                return len(items)
            if isinstance(each, LayerConfigs):
                return self.attribute(each.config, "num_hidden_layers")
            if isinstance(each, Range):
                return each.count
            return formula("len", each.numbered if isinstance(each, Instance) else each)

        return self.each(value, of_one)

    def item(self, owner: Any, key: Any) -> Any:
        key = self.narrowed(key)
        if isinstance(key, Choice) and not is_data(owner):
            return self.each(key, lambda each: self.item(owner, each))
        return self.each(owner, lambda each: self.narrowed(self.item_of_one(each, key)))

    def item_of_one(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, LayerConfigs):
            return formula("layer", owner.config, key)
        if isinstance(owner, Range) and not (isinstance(key, int) and key < 0):
            return owner.item(key)
        if isinstance(owner, Tensor):
            return Tensor(unknown())
        if isinstance(owner, Instance) and isinstance(key, str):
            return owner.entries.get(key, unknown())
        if isinstance(owner, Record) and is_plain(key):
            stored = ABSENT if owner.base is None else formula("item", owner.base, key)
            return owner.entries.get(key, stored)
        if isinstance(owner, Mapping):
            return self.item_of_table(owner, key)
        items = None if isinstance(owner, Record) else self.fixed(owner)
        if items is not None and isinstance(key, int):
            return items[key] if -len(items) <= key < len(items) else ABSENT
        if is_data(owner):
            return formula("item", owner, key)
        if isinstance(owner, Record):
            return self.first_equal(key, list(owner.entries.items()))
        return unknown() if items is None else self.first_equal(key, list(enumerate(items)))

    def item_of_table(self, table: Mapping[Any, Any], key: Any) -> Any:
        raise NotImplementedError

    def first_equal(self, key: Any, pairs: list[tuple[Any, Any]]) -> Any:
        if not pairs:
            return ABSENT
        return self.either(
            self.binary("==", key, pairs[0][0]),
            lambda: pairs[0][1],
            lambda: self.first_equal(key, pairs[1:]),
        )

    def part(self, owner: Any, bounds: tuple[Any, Any, Any]) -> Any:
        """`owner[start:stop:step]`."""
        items = self.fixed(owner)
        if items is None or not is_plain(bounds):
            return formula("slice", owner, *bounds)
        if isinstance(owner, tuple | str):
            return owner[slice(*bounds)]
        return self.new_items(items[slice(*bounds)])

    def with_item(self, owner: Any, key: Any, value: Any) -> Any:
        """Sets an item. The result is the owner, or a formula that must take its place."""
        if isinstance(owner, Record) and is_plain(key):
            self.store(owner, key, self.item(owner, key), value)
        elif isinstance(owner, Instance) and isinstance(key, str):
            self.set_attribute(owner, key, value)
        elif isinstance(owner, Instance) and issubclass(
            owner.cls, nn.ModuleDict | nn.ParameterDict
        ):
            self.append(owner.named, (key, value))
        elif isinstance(owner, Instance):
            owner.numbered.entries = [((), Spread(unknown()))]
        elif not isinstance(owner, Tensor):
            return formula("with", owner, key, value)
        return owner

    def contains(self, owner: Any, key: Any) -> Any:
        def in_one(each: Any) -> Any:
            if isinstance(each, Record) and is_plain(key):
                return negation(self.truth(self.is_kind(self.item(each, key), KIND_OF_ABSENT)))
            if isinstance(each, Mapping) and len(each) < MOST_LISTED_KEYS:
                each = tuple(each)
            if isinstance(each, Record) and not any(map(may_be_absent, each.entries.values())):
                each = tuple(each.entries) if each.base is None else each
            items = each if isinstance(each, str) else self.fixed(each)
            if items is not None and is_plain(key) and is_plain(tuple(items)):
                return key in items
            return formula("in", key, each)

        return self.each(owner, in_one)

    # Arithmetic

    def binary(self, sign: str, a: Any, b: Any) -> Any:
        a, b = self.narrowed(a), self.narrowed(b)
        if is_plain(a) and is_plain(b):
            return OPERATORS[sign](a, b)
        if isinstance(a, Tensor) or isinstance(b, Tensor):
            return self.elementwise(a, b)
        if isinstance(a, Choice) and (not is_data(a) or (sign == "==" and is_plain(b))):
            return self.each(a, lambda each: self.binary(sign, each, b))
        if sign == "+" and any(isinstance(each, Items | tuple) for each in (a, b)):
            if isinstance(a, tuple) and isinstance(b, tuple):
                return a + b
            return self.new_items([Spread(a), Spread(b)])
        if sign == "*" and isinstance(b, int) and (items := self.fixed(a)) is not None:
            return self.new_items(items * b)
        if sign == "==" and inspect.isclass(a) and inspect.isclass(b):
            return a is b
        return arithmetic(sign, a, b)

    def elementwise(self, a: Any, b: Any) -> Tensor:
        tensor, other = (a, b) if isinstance(a, Tensor) else (b, a)
        if isinstance(other, Tensor):
            return Tensor(tensor.shape if lower(tensor.shape) is lower(other.shape) else unknown())
        return Tensor(unknown() if is_unknown(other) else tensor.shape)

    def are_identical(self, a: Any, b: Any) -> Any:
        if b is None:
            return self.is_kind(a, KINDS[type(None)])
        if isinstance(b, bool) and not isinstance(a, SCALARS):
            return self.either(
                self.is_kind(a, KINDS[bool]), lambda: self.binary("==", a, b), lambda: False
            )
        if isinstance(a, Formula | Choice) or isinstance(b, Formula | Choice):
            raise UnsupportedError("identity of formulas")
        return a is b
