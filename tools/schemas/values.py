"""The values that a constructor computes with while its config is not yet known.

Whatever does not depend on the config is an ordinary Python value. A number, text or list that does
is a `Formula`. Objects that code can change are modelled by the other classes here.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

SCALARS = (bool, int, float, str, type(None))


class UnsupportedError(Exception):
    """The code does something that cannot be followed, so its result is unknown."""


@dataclass(frozen=True, eq=False)
class Formula:
    """An operation of src/schema/formulas.cpp. Equal formulas are one object."""

    operation: str
    arguments: tuple[Any, ...]

    def __bool__(self) -> bool:
        raise UnsupportedError("a formula has no truth value yet")


_formulas: dict[tuple[Any, ...], Formula] = {}
_serial_numbers = itertools.count()

# These may have a result even if an argument has none.
TOLERANT = {"if", "else", "list", "with", "for"}


def formula(operation: str, *arguments: Any) -> Formula:
    lowered = tuple(lower(argument) for argument in arguments)
    if operation not in TOLERANT and any(map(is_unknown, lowered)):
        return unknown()
    key = (operation, *((type(argument), argument) for argument in lowered))
    return _formulas.setdefault(key, Formula(operation, lowered))


def unknown() -> Formula:
    """Each is distinct, so that two unknown conditions are never taken for one."""
    return Formula("unknown", ())


def variable() -> Formula:
    return formula("index", next(_serial_numbers))


# For a variable that one turn of a loop leaves to the next: its first value, and its next one. The
# second is in terms of the variable itself, so it can only be filled in once the turn is traced.
RECURRENCES: dict[Formula, tuple[Any, Any]] = {}


def carried(index: Formula) -> Formula:
    return formula("carried", index, next(_serial_numbers))


def is_a(value: Any, *operations: str) -> bool:
    return isinstance(value, Formula) and value.operation in operations


def is_unknown(value: Any) -> bool:
    return is_a(value, "unknown")


@dataclass(frozen=True)
class Branch:
    """The code runs only if the truth of `condition` is `holds`."""

    condition: Formula
    holds: bool


@dataclass(frozen=True, eq=False)
class Loop:
    """The code runs once for each `index` below `count`."""

    index: Formula
    count: Any


Guard = Branch | Loop
Guards = tuple[Guard, ...]


@dataclass(eq=False)
class Choice:
    """One of two values, which need not be formulas: an attention or a convolution, say."""

    condition: Formula
    yes: Any
    no: Any


@dataclass(eq=False)
class Range:
    """A sequence whose length is a formula, such as the result of `range`, `zip` or `enumerate`."""

    count: Any
    item: Callable[[Any], Any]


@dataclass(eq=False)
class Spread:
    """All the items of a list whose length depends on the config."""

    items: Any


@dataclass(eq=False)
class Items:
    """A list. Each entry is there under the guards that were added since the list was made."""

    made_under: Guards
    entries: list[tuple[Guards, Any]] = field(default_factory=list)


@dataclass(eq=False)
class Record:
    """A dict: the formula `base`, if there is one, with `entries` in place of its own."""

    made_under: Guards
    entries: dict[Any, Any] = field(default_factory=dict)
    base: Formula | None = None


@dataclass(eq=False)
class Config:
    """The config object `base` with `entries` set on it. Its class may depend on the file."""

    made_under: Guards
    base: Formula
    cls: Any
    entries: dict[str, Any] = field(default_factory=dict)
    parts: dict[str, Config] = field(default_factory=dict)  # The sub-configs that were read.
    arguments: Record | None = None  # While it is being built: the file's keys that are no fields.


@dataclass(eq=False)
class Tensor:
    shape: Any
    is_stored: bool = False


@dataclass(eq=False)
class Mount:
    """A model inside another, which has a row of its own unless its owner has changed it."""

    model_class: Any
    config: Any
    is_intact: bool = True


@dataclass(eq=False)
class Instance:
    """An object, which is nearly always a module."""

    made_under: Guards
    cls: Any
    numbered: Items  # The modules of a ModuleList or a Sequential.
    named: Items  # Pairs of a name that is a formula, and a module.
    inside: tuple[Mount, ...] = ()
    mount: Mount | None = None
    entries: dict[str, Any] = field(default_factory=dict)


def lower(value: Any) -> Any:
    """The scalar or formula for a value. It is unknown for a module, a class and the like."""
    match value:
        case Formula() | bool() | int() | str() | None:
            return value
        case float():
            return value if abs(value) < 1e300 else unknown()
        case tuple() | list():
            return formula("list", *value)
        case Choice():
            return conditional(value.condition, lower(value.yes), lower(value.no))
        case Range():
            index = variable()
            return formula("for", index, value.count, [value.item(index)])
        case Items():
            return lower_entries(value.entries)
        case Record():
            return with_entries(EMPTY if value.base is None else value.base, value.entries)
        case Config():
            changed = {k: v for k, v in value.parts.items() if lower(v) is not v.base}
            return with_entries(value.base, changed | value.entries)
    return unknown()


def with_entries(base: Formula, entries: dict[Any, Any]) -> Formula:
    return formula("with", base, *itertools.chain(*entries.items())) if entries else base


def nested(entries: Iterable[tuple[Guards, Any]]) -> Iterator[tuple[Guard | None, Any]]:
    """Each entry that has no guard, and each run of entries that have the same first guard.

    What one loop appends takes turns, so it must stay in one loop.
    """
    for guard, run in itertools.groupby(entries, lambda entry: entry[0][:1]):
        if guard:
            yield guard[0], [(guards[1:], value) for guards, value in run]
        else:
            yield from ((None, value) for _, value in run)


def lower_entries(entries: Iterable[tuple[Guards, Any]]) -> Any:
    parts: list[Any] = []
    for guard, inner in nested(entries):
        if guard is None:
            part = lower(inner.items if isinstance(inner, Spread) else [inner])
        elif isinstance(guard, Loop):
            part = formula("for", guard.index, guard.count, lower_entries(inner))
        else:
            sides: list[Any] = [lower_entries(inner), []]
            part = formula("if", guard.condition, *(sides if guard.holds else reversed(sides)))
        if parts and is_a(parts[-1], "list") and is_a(part, "list"):
            part = formula("list", *parts.pop().arguments, *part.arguments)
        parts.append(part)
    return functools.reduce(functools.partial(formula, "+"), parts) if parts else formula("list")


def are_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, SCALARS) and a == b)


def conditional(condition: Formula, yes: Any, no: Any) -> Any:
    if are_same(yes, no):
        return yes
    return unknown() if is_unknown(yes) and is_unknown(no) else formula("if", condition, yes, no)


def arithmetic(sign: str, a: Any, b: Any) -> Any:
    """Leaves out the steps that change nothing, which torch's own layers are full of."""
    if (sign in ("*", "//") and are_same(b, 1)) or (sign in ("+", "-") and are_same(b, 0)):
        return a
    if (sign == "*" and are_same(a, 1)) or (sign == "+" and are_same(a, 0)):
        return b
    return 0 if sign == "%" and are_same(b, 1) else formula(sign, a, b)


@functools.cache
def free_indexes(value: Any) -> frozenset[Formula]:
    """The indexes of the loops around a formula that it depends on."""
    if not isinstance(value, Formula):
        return frozenset()
    if is_a(value, "index", "carried"):
        return frozenset([value, *(value.arguments[:1] if is_a(value, "carried") else [])])
    inner = frozenset[Formula]().union(*map(free_indexes, value.arguments))
    return inner - {value.arguments[0]} if is_a(value, "for", "at") else inner


def is_plain(value: Any) -> bool:
    """Whether Python itself can compute with the value."""
    return all(map(is_plain, value)) if isinstance(value, tuple) else isinstance(value, SCALARS)


def is_data(value: Any) -> bool:
    """Whether a formula can stand for all of the value."""
    match value:
        case Choice():
            return is_data(value.yes) and is_data(value.no)
        case tuple():
            return all(map(is_data, value))
        case Items():
            return all(is_data(item) for _, item in value.entries)
        case Record():
            return all(map(is_data, value.entries.values()))
        case Spread():
            return is_data(value.items)
    return isinstance(value, (*SCALARS, Formula, Range, Config))


ABSENT = formula("absent")  # What a lookup gives if there is no such key or attribute.
EMPTY = formula("dict", [])
