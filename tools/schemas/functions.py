"""Python's built-in functions, and the methods of lists, dicts and texts, on traced values."""

import collections
import collections.abc
import copy
import functools
import math
from collections.abc import Callable
from typing import Any

from objects import KIND_OF_ABSENT, KIND_OF_CONFIG, KINDS
from paths import negation
from tracer import Tracer
from transformers import PreTrainedConfig
from values import (
    ABSENT,
    Config,
    Formula,
    Instance,
    Items,
    Range,
    Record,
    Spread,
    Tensor,
    formula,
    is_data,
    is_plain,
    unknown,
)

# What to do instead of calling a function. Each takes the tracer, and then the call's arguments.
STAND_INS: dict[Any, Callable[..., Any]] = {}


def stands_in_for(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(stand_in: Callable[..., Any]) -> Callable[..., Any]:
        STAND_INS.update(dict.fromkeys(functions, stand_in))
        return stand_in

    return register


def as_plain(tracer: Tracer, value: Any) -> Any:
    """A list of a fixed length becomes a tuple, which Python may be able to compute with."""
    items = tracer.fixed(value) if isinstance(value, Items) else None
    return tracer.narrowed(value) if items is None else tuple(items)


def apply(function: Any, operation: str, tracer: Tracer, *arguments: Any) -> Any:
    values = tuple(as_plain(tracer, argument) for argument in arguments)
    if is_plain(values):
        return tracer.adopt(function(*values))
    if operation in ("min", "max") and len(values) > 1:
        values = (values,)
    return formula(operation, *values) if len(values) == 1 else unknown()


OPERATIONS: list[Any] = [int, float, str, round, min, max, sum, any, all, sorted]
OPERATIONS += [math.ceil, math.floor, math.sqrt, math.log2, math.prod]
STAND_INS |= {each: functools.partial(apply, each, each.__name__) for each in OPERATIONS}


@stands_in_for(abs)
def absolute(tracer: Tracer, value: Any) -> Any:
    return tracer.call(max, [value, tracer.binary("*", value, -1)])


@stands_in_for(bool)
def boolean(tracer: Tracer, value: Any) -> Any:
    return negation(negation(tracer.truth(value)))


@stands_in_for(len)
def length(tracer: Tracer, value: Any) -> Any:
    return tracer.length(value)


@stands_in_for(list, tuple)
def new_list(tracer: Tracer, values: Any = ()) -> Any:
    if isinstance(values, Formula):
        return formula("slice", formula("keys", values), None, None, None)
    items = tracer.fixed(values)
    return tracer.new_items([Spread(values)] if items is None else items)


@stands_in_for(set, frozenset)
def new_set(tracer: Tracer, values: Any = ()) -> Any:
    return apply(set, "set", tracer, values)


@stands_in_for(reversed)
def in_reverse(tracer: Tracer, values: Any) -> Any:
    return tracer.part(values, (None, None, -1))


@stands_in_for(dict, collections.OrderedDict)
def new_dict(tracer: Tracer, source: Any = (), /, **entries: Any) -> Any:
    record = Record(tracer.guards)
    pairs = None if isinstance(source, Record) else tracer.fixed(source)
    if pairs is not None and all(is_plain(tracer.item(pair, 0)) for pair in pairs):
        record.entries = {tracer.item(pair, 0): tracer.item(pair, 1) for pair in pairs}
    elif isinstance(source, Items) and not is_data(source):
        return source  # Only a ModuleDict or a Sequential takes it, and those take pairs too.
    else:
        tracer.merge(record, source if isinstance(source, Record) else formula("dict", source))
    record.entries |= entries
    return record


@stands_in_for(range)
def new_range(tracer: Tracer, *bounds: Any) -> Any:
    if is_plain(bounds):
        return tuple(range(*bounds))
    start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    count = tracer.binary("-", stop, start)
    if not (is_plain(step) and step == 1):
        count = formula("ceil", formula("/", count, step))
    return Range(
        count if len(bounds) == 1 else formula("max", [count, 0]),
        lambda i: tracer.binary("+", start, tracer.binary("*", i, step)),
    )


@stands_in_for(zip)
def zipped(tracer: Tracer, *sequences: Any, strict: Any = False) -> Any:
    count = functools.reduce(
        lambda a, b: a if a is b else tracer.call(min, [a, b]), map(tracer.length, sequences)
    )
    return tabulated(tracer, count, lambda i: tuple(tracer.item(each, i) for each in sequences))


@stands_in_for(enumerate)
def enumerated(tracer: Tracer, values: Any, start: Any = 0) -> Any:
    return tabulated(
        tracer,
        tracer.length(values),
        lambda i: (tracer.binary("+", i, start), tracer.item(values, i)),
    )


def tabulated(tracer: Tracer, count: Any, item: Callable[[Any], Any]) -> Any:
    return tuple(map(item, range(count))) if isinstance(count, int) else Range(count, item)


@stands_in_for(isinstance)
def is_instance(tracer: Tracer, value: Any, classes: Any) -> Any:
    def flat(each: Any) -> list[type]:
        return [c for part in each for c in flat(part)] if isinstance(each, tuple) else [each]

    wanted = tuple(flat(classes))
    kinds = "".join(kind for cls, kind in KINDS.items() if issubclass(cls, wanted))

    def test(each: Any) -> Any:
        if isinstance(each, Instance):
            return issubclass(each.cls, wanted) if each.cls else unknown()
        if isinstance(each, tuple | Items):
            return issubclass(tuple, wanted) or issubclass(list, wanted)
        if isinstance(each, Tensor):
            return unknown()
        if isinstance(each, Config) and each.cls and issubclass(each.cls, wanted):
            return tracer.is_kind(each, KIND_OF_CONFIG)
        if issubclass(PreTrainedConfig, wanted):
            return tracer.is_kind(each, kinds + KIND_OF_CONFIG)
        # A formula does not tell a tuple from a list, or one config's class from another's.
        doubtful = "l" if tuple in wanted and "l" not in kinds else ""
        if any(issubclass(cls, PreTrainedConfig) for cls in wanted):
            doubtful += KIND_OF_CONFIG
        is_doubtful = tracer.is_kind(each, doubtful) if doubtful else False
        return tracer.either(
            is_doubtful, unknown, lambda: tracer.is_kind(each, kinds) if kinds else False
        )

    return tracer.each(value, test)


@stands_in_for(getattr)
def get_attribute(tracer: Tracer, owner: Any, name: Any, default: Any = ABSENT) -> Any:
    def get(each: Any) -> Any:
        if not isinstance(each, str):
            return formula("attribute", owner, each)
        found = tracer.attribute(owner, each)
        return found if default is ABSENT else tracer.otherwise(found, default)

    return tracer.each(name, get)


@stands_in_for(hasattr)
def has_attribute(tracer: Tracer, owner: Any, name: Any) -> Any:
    found = get_attribute(tracer, owner, name)
    return negation(tracer.truth(tracer.is_kind(found, KIND_OF_ABSENT)))


@stands_in_for(setattr)
def set_attribute(tracer: Tracer, owner: Any, name: Any, value: Any) -> None:
    def set_on(each: Any) -> None:
        if isinstance(name, str):
            tracer.set_attribute(each, name, value)
        elif isinstance(each, Instance):
            tracer.append(each.named, (name, value))
        elif isinstance(each, Config):
            each.base, each.entries, each.parts = unknown(), {}, {}

    tracer.each(owner, set_on)


@stands_in_for(delattr)
def delete_attribute(tracer: Tracer, owner: Any, name: Any) -> None:
    set_attribute(tracer, owner, name, ABSENT)


@stands_in_for(copy.copy, copy.deepcopy)
def copied(tracer: Tracer, value: Any) -> Any:
    def of_one(each: Any) -> Any:
        if not isinstance(each, Config | Record | Items):
            return each
        twin: Any = copy.copy(each)
        twin.made_under, twin.entries = tracer.guards, copy.copy(each.entries)
        if isinstance(twin, Config):
            twin.parts = {name: of_one(part) for name, part in twin.parts.items()}
        return twin

    return tracer.each(value, of_one)


@stands_in_for(functools.partial)
def partial(tracer: Tracer, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    # It is never run, and only holds what is traced when it is called.
    return functools.partial(lambda *_, **__: None, function, *arguments, **keywords)


def call_container_method(tracer: Tracer, owner: Any, name: str, arguments: list[Any]) -> Any:
    """Returns the result, and what the list, dict or text is afterwards."""
    first = arguments[0] if arguments else None
    default = arguments[1] if len(arguments) > 1 else None
    if name in ("append", "extend"):
        more = (first,) if name == "append" else first
        if not isinstance(owner, Items):
            return None, formula("+", owner, more)
        tracer.extend(owner, more)
        return None, owner
    if name == "update":
        if not isinstance(owner, Record):
            return None, formula("merge", owner, first)
        tracer.merge(owner, first)
        return None, owner
    if name in ("pop", "setdefault") and isinstance(first, str):
        value = tracer.otherwise(tracer.item(owner, first), default)
        return value, tracer.with_item(owner, first, ABSENT if name == "pop" else value)
    if name in ("pop", "setdefault", "insert", "remove", "sort", "reverse", "add", "discard"):
        return unknown(), unknown()
    return read_container(tracer, owner, name, first, default), owner


def read_container(tracer: Tracer, owner: Any, name: str, first: Any, default: Any) -> Any:
    if name == "get":
        return tracer.otherwise(tracer.item(owner, first), default)
    if name == "copy":
        return copied(tracer, owner)
    if name in ("keys", "values", "items"):
        fixed = tracer.fixed(owner)
        keys = formula("keys", owner) if fixed is None else tuple(fixed)

        def entry(i: Any) -> Any:
            key = tracer.item(keys, i)
            pair = (key, tracer.item(owner, key))
            return {"keys": pair[0], "values": pair[1], "items": pair}[name]

        return tabulated(tracer, tracer.length(keys), entry)
    if name in ("index", "count", "split", "startswith") and default is None:
        return formula({"index": "find"}.get(name, name), owner, first)
    return formula(name, owner) if name in ("lower", "strip") and first is None else unknown()
