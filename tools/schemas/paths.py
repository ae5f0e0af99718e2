"""Running both sides of a branch, and the body of a loop once for all its turns.

Nothing is copied at a branch. Instead an assignment remembers the conditions that it ran under: in
`if config.bias: x = 1`, x becomes "1 if config.bias, and otherwise what it was".
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from values import (
    ABSENT,
    SCALARS,
    Branch,
    Choice,
    Config,
    Formula,
    Guard,
    Guards,
    Instance,
    Items,
    Loop,
    Range,
    Record,
    Spread,
    Tensor,
    are_same,
    conditional,
    formula,
    free_indexes,
    is_a,
    is_unknown,
    lower,
    unknown,
)


def branch(condition: Formula, holds: bool) -> Branch:
    while is_a(condition, "not") and isinstance(condition.arguments[0], Formula):
        condition, holds = condition.arguments[0], not holds
    return Branch(condition, holds)


def negation(truth: Any) -> Any:
    return formula("not", truth) if isinstance(truth, Formula) else not truth


def choice(taken: Branch, value: Any, otherwise: Any) -> Any:
    yes, no = (value, otherwise) if taken.holds else (otherwise, value)
    return yes if are_same(yes, no) else Choice(taken.condition, yes, no)


class Path:
    """The branches and loops around the code that is being traced."""

    def __init__(self) -> None:
        self.guards: Guards = ()

    @contextmanager
    def under(self, *guards: Guard) -> Iterator[None]:
        before = self.guards
        self.guards += guards
        try:
            yield
        finally:
            self.guards = before

    def since(self, made_under: Guards) -> Guards:
        return tuple(guard for guard in self.guards if guard not in made_under)

    def settled(self, condition: Formula) -> bool | None:
        taken = branch(condition, True)
        if taken in self.guards:
            return True
        return False if Branch(taken.condition, not taken.holds) in self.guards else None

    def narrowed(self, value: Any) -> Any:
        """The value, without the choices that the path has already made."""
        while isinstance(value, Choice) and (holds := self.settled(value.condition)) is not None:
            value = value.yes if holds else value.no
        return value

    def either(self, test: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        truth = self.truth(test)
        if isinstance(truth, bool):
            return self.narrowed(yes() if truth else no())
        with self.under(branch(truth, True)):
            first = self.narrowed(yes())
        with self.under(branch(truth, False)):
            return choice(branch(truth, True), first, self.narrowed(no()))

    def each(self, value: Any, function: Callable[[Any], Any]) -> Any:
        """Applies the function to each thing that the value may be."""
        value = self.narrowed(value)
        if not isinstance(value, Choice):
            return function(value)
        return self.either(
            value.condition,
            lambda: self.each(value.yes, function),
            lambda: self.each(value.no, function),
        )

    def truth(self, value: Any) -> bool | Formula:
        value = self.narrowed(value)
        if isinstance(value, Choice):
            return truth_of_choices(self.each(value, self.truth))
        if isinstance(value, Items) and (items := self.fixed(value)) is not None:
            return bool(items)
        if isinstance(value, Items | Record | Range | Config):
            value = lower(value)
        if isinstance(value, Tensor):
            return unknown()
        if isinstance(value, Formula):
            settled = self.settled(value)
            return value if settled is None else settled
        return bool(value) if isinstance(value, (*SCALARS, tuple)) else True

    def overwritten(self, old: Any, new: Any, guards: Guards) -> Any:
        """What a variable holds after an assignment under these guards."""
        if not guards:
            return new
        first, rest = guards[0], guards[1:]
        if isinstance(first, Loop):
            return self.overwritten(old, new, rest)
        inside = outside = old
        if isinstance(old, Choice) and old.condition is first.condition:
            inside, outside = (old.yes, old.no) if first.holds else (old.no, old.yes)
        return choice(first, self.overwritten(inside, new, rest), outside)

    def store(self, owner: Record | Config | Instance, key: Any, old: Any, new: Any) -> None:
        guards = self.since(owner.made_under)
        indexes = {guard.index for guard in guards if isinstance(guard, Loop)}
        # What a loop stores may differ from turn to turn, unless it only fills in a config.
        if indexes:
            inputs = [lower(new), *(g.condition for g in guards if isinstance(g, Branch))]
            if not isinstance(owner, Config) or any(indexes & free_indexes(f) for f in inputs):
                new = unknown()
                guards = tuple(itertools.takewhile(lambda g: isinstance(g, Branch), guards))
        owner.entries[key] = self.overwritten(old, new, guards)

    def append(self, items: Items, value: Any) -> None:
        items.entries.append((self.since(items.made_under), value))

    def extend(self, items: Items, more: Any) -> None:
        def add(each: Any) -> None:
            each = each.numbered if isinstance(each, Instance) else each
            if not isinstance(each, Items):
                for item in each if isinstance(each, tuple) else [Spread(each)]:
                    self.append(items, item)
                return
            for guards, item in list(each.entries):
                with self.under(*guards):
                    self.append(items, item)

        self.each(more, add)

    def new_items(self, values: Any = ()) -> Items:
        """A list of the values, in which a `Spread` stands for several."""
        items = Items(self.guards)
        for value in values:
            self.extend(items, value.items if isinstance(value, Spread) else (value,))
        return items

    def fixed(self, value: Any) -> list[Any] | None:
        """The items of a sequence, if their number does not depend on the config."""
        value = self.narrowed(value)
        if isinstance(value, Instance):
            value = value.numbered
        if isinstance(value, tuple | str):
            return list(value)
        if isinstance(value, Record) and value.base is None:
            sure = not any(may_be_absent(entry) for entry in value.entries.values())
            return list(value.entries) if sure else None
        if isinstance(value, Items) and all(
            not isinstance(item, Spread) and all(guard in self.guards for guard in guards)
            for guards, item in value.entries
        ):
            return [item for _, item in value.entries]
        return None


def may_be_absent(value: Any) -> bool:
    if isinstance(value, Choice):
        return may_be_absent(value.yes) or may_be_absent(value.no)
    return value is ABSENT


def truth_of_choices(value: Any) -> bool | Formula:
    if not isinstance(value, Choice):
        return value  # type: ignore[no-any-return]
    yes, no = truth_of_choices(value.yes), truth_of_choices(value.no)
    if isinstance(yes, bool) and isinstance(no, bool) and yes != no:
        return value.condition if yes else formula("not", value.condition)
    if is_unknown(value.condition) and not isinstance(yes, bool) and not isinstance(no, bool):
        return unknown()
    return conditional(value.condition, yes, no)  # type: ignore[no-any-return]
