"""Runs the library's Python source on traced values, statement by statement.

A statement that cannot be followed makes what it assigns unknown, and tracing goes on.
"""

import ast
import builtins
import functools
import inspect
import logging
import re
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from objects import Objects, Super
from paths import branch, may_be_absent, negation
from values import (
    ABSENT,
    RECURRENCES,
    Choice,
    Formula,
    Guards,
    Instance,
    Items,
    Loop,
    Record,
    Spread,
    Tensor,
    UnsupportedError,
    carried,
    formula,
    is_data,
    is_plain,
    lower,
    unknown,
    variable,
)

SIGNS = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
}

# Variables of our own, which say that the rest of a function, a loop or one turn is skipped.
RETURNED, BROKE, CONTINUED, RESULT = "<returned>", "<broke>", "<continued>", "<result>"

MOST_NESTED_CALLS = 60
MOST_UNROLLED_TURNS = 64

log = logging.getLogger(__name__)

Definition = ast.FunctionDef | ast.Lambda


@dataclass(eq=False)
class Frame:
    made_under: Guards
    function: types.FunctionType  # For its globals and its closure.
    outer: "Frame | None" = None
    variables: dict[str, Any] = field(default_factory=dict)
    tests: list[str] = field(default_factory=list)  # Of the `if` statements that are being run.


@dataclass(eq=False)
class Closure:
    definition: Definition
    frame: Frame


@functools.cache
def definitions_in(file: str) -> dict[int, Definition]:
    """By the line on which each starts, decorators included."""
    return {
        min(each.lineno for each in [node, *getattr(node, "decorator_list", [])]): node
        for node in ast.walk(ast.parse(Path(file).read_text(encoding="utf-8")))
        if isinstance(node, ast.FunctionDef)
    }


def assigned_names(node: ast.AST) -> list[ast.Name]:
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    return [name for name in names if isinstance(name.ctx, ast.Store)]


def condition_text(test: ast.expr) -> str:
    return re.sub(r"\b(self|config)\.", "", ast.unparse(test))


class Tracer(Objects):
    def __init__(self) -> None:
        super().__init__()
        self.frames: list[Frame] = []

    def call_method(self, owner: Any, name: str, arguments: list[Any], keywords: Record) -> Any:
        """Returns the result, and what the owner is afterwards."""
        raise NotImplementedError

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    @contextmanager
    def inside(self, frame: Frame) -> Iterator[None]:
        if len(self.frames) > MOST_NESTED_CALLS:
            raise UnsupportedError("recursion")
        self.frames.append(frame)
        try:
            yield
        finally:
            self.frames.pop()

    # Functions

    def trace(self, function: Any, arguments: list[Any], keywords: Record) -> Any:
        if isinstance(function, Closure):
            definition = function.definition
            frame = Frame(self.guards, function.frame.function, function.frame)
        else:
            code = function.__code__
            definition = definitions_in(code.co_filename)[code.co_firstlineno]
            frame = Frame(self.guards, function)
        with self.inside(frame):
            self.bind(definition.args, arguments, keywords)
            if isinstance(definition, ast.Lambda):
                return self.value(definition.body)
            if any(isinstance(each, ast.Yield | ast.YieldFrom) for each in ast.walk(definition)):
                return unknown()
            self.run_all(definition.body)
            return self.otherwise(frame.variables.get(RESULT), None)

    def bind(self, signature: ast.arguments, arguments: list[Any], keywords: Record) -> None:
        positional = [each.arg for each in signature.posonlyargs + signature.args]
        defaults: dict[str, ast.expr | None] = dict(
            zip(reversed(positional), reversed(signature.defaults), strict=False)
        )
        defaults |= zip((a.arg for a in signature.kwonlyargs), signature.kw_defaults, strict=True)
        if any(isinstance(each, Spread) for each in arguments[: len(positional)]):
            raise UnsupportedError("an unknown number of arguments")
        variables = dict(zip(positional, arguments, strict=False))
        rest = Record(self.guards, dict(keywords.entries), keywords.base)
        for name in positional[len(arguments) :] + [each.arg for each in signature.kwonlyargs]:
            default = defaults.get(name)
            fallback = self.value(default) if default else unknown()
            found = self.item(rest, name)
            is_given = name in rest.entries and rest.base is None and not may_be_absent(found)
            variables[name] = found if is_given else self.otherwise(found, fallback)
            rest.entries.pop(name, None)
        if signature.vararg:
            variables[signature.vararg.arg] = self.sequence(arguments[len(positional) :])
        if signature.kwarg:
            variables[signature.kwarg.arg] = rest
        self.frame.variables |= variables

    def sequence(self, items: list[Any]) -> Any:
        is_open = any(isinstance(item, Spread) for item in items)
        return self.new_items(items) if is_open else tuple(items)

    # Variables

    def read(self, name: str) -> Any:
        frame: Frame | None = self.frame
        while frame:
            if name in frame.variables:
                return self.narrowed(frame.variables[name])
            frame = frame.outer
        function = self.frame.function
        if name in function.__code__.co_freevars and function.__closure__:
            cell = function.__closure__[function.__code__.co_freevars.index(name)]
            return self.adopt(cell.cell_contents)
        return self.adopt(function.__globals__.get(name, getattr(builtins, name, ABSENT)))

    def write(self, name: str, value: Any) -> None:
        frame = self.frame
        old = frame.variables.get(name, False if name in (RETURNED, BROKE, CONTINUED) else ABSENT)
        frame.variables[name] = self.overwritten(old, value, self.since(frame.made_under))

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name():
                self.write(target.id, value)
            case ast.Attribute():
                self.change(target.value, lambda o: self.with_attribute(o, target.attr, value))
            case ast.Subscript() if isinstance(target.slice, ast.Slice):
                self.change(target.value, lambda o: o if isinstance(o, Tensor) else unknown())
            case ast.Subscript():
                key = self.value(target.slice)
                self.change(target.value, lambda owner: self.with_item(owner, key, value))
            case ast.Tuple() | ast.List():
                is_starred = any(isinstance(each, ast.Starred) for each in target.elts)
                for i, each in enumerate(target.elts):
                    self.assign(each, unknown() if is_starred else self.item(value, i))

    def with_attribute(self, owner: Any, name: str, value: Any) -> Any:
        if isinstance(owner, Formula):
            return formula("with", owner, name, value)
        self.set_attribute(owner, name, value)
        return owner

    def change(self, place: ast.expr, edit: Callable[[Any], Any]) -> None:
        """A formula cannot be changed, so the edited one is assigned to where it came from."""

        def apply(owner: Any) -> None:
            if (edited := edit(owner)) is not owner:
                self.assign(place, edited)

        self.each(self.value(place), apply)

    # Statements

    def run_all(self, statements: list[ast.stmt]) -> None:
        with self.under():
            for statement in statements:
                for flag in (RETURNED, BROKE, CONTINUED):
                    has_left = self.truth(self.frame.variables.get(flag, False))
                    if has_left is True:
                        return
                    if has_left is not False:
                        self.guards += (branch(has_left, False),)
                try:
                    self.run(statement)
                except Exception as error:
                    log.debug("%r in: %s", error, ast.unparse(statement)[:120])
                    self.forget(statement)
                if isinstance(statement, ast.Raise):
                    return

    def forget(self, statement: ast.AST) -> None:
        for name in assigned_names(statement):
            self.write(name.id, unknown())
        if isinstance(statement, ast.Return):
            self.write(RESULT, unknown())
            self.write(RETURNED, True)
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(place, "append" | "extend"))):
                self.each(self.value(place), self.add_unknown_items)
        for target in getattr(statement, "targets", []):
            if isinstance(target, ast.Attribute) and isinstance(target.value, ast.Name):
                self.assign(target, unknown())

    def add_unknown_items(self, owner: Any) -> None:
        items = owner.numbered if isinstance(owner, Instance) else owner
        if isinstance(items, Items):
            self.append(items, Spread(unknown()))

    def run(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr():
                self.value(node.value)
            case ast.Assign():
                value = self.value(node.value)
                for target in node.targets:
                    self.assign(target, value)
            case ast.AnnAssign() if node.value:
                self.assign(node.target, self.value(node.value))
            case ast.AugAssign():
                self.update(node)
            case ast.Delete():
                for target in node.targets:
                    self.assign(target, ABSENT)
            case ast.If():
                text = condition_text(node.test)
                self.either(
                    self.value(node.test),
                    lambda: self.run_branch(text, node.body),
                    lambda: self.run_branch(f"not ({text})", node.orelse),
                )
            case ast.For():
                self.run_loop(node)
            case ast.While():
                self.forget(node)
                with self.under(Loop(variable(), unknown())):
                    self.run_turn(node.body)
                self.frame.variables.pop(BROKE, None)
                self.forget(node)
            case ast.With() | ast.Try():
                self.run_all(node.body)
            case ast.Return():
                self.write(RESULT, self.value(node.value) if node.value else None)
                self.write(RETURNED, True)
            case ast.Break() | ast.Continue():
                self.write(BROKE if isinstance(node, ast.Break) else CONTINUED, True)
            case ast.Raise() if self.frame.tests:
                self.refuse(self.frame.tests[-1])
            case ast.Assert():
                reason = f"not ({condition_text(node.test)})"
                self.either(self.value(node.test), lambda: None, lambda: self.refuse(reason))
            case ast.FunctionDef():
                self.write(node.name, Closure(node, self.frame))
            case ast.ImportFrom() if node.level > 0 or node.module == "transformers":
                imported: dict[str, Any] = {}
                code = compile(ast.Module([node], []), "<import>", "exec")
                exec(code, self.frame.function.__globals__, imported)
                self.frame.variables |= {k: self.adopt(v) for k, v in imported.items()}
            case ast.Import() | ast.ImportFrom():
                for alias in node.names:
                    self.write((alias.asname or alias.name).partition(".")[0], unknown())

    def run_branch(self, test: str, statements: list[ast.stmt]) -> None:
        self.frame.tests.append(test)
        self.run_all(statements)
        self.frame.tests.pop()

    def update(self, node: ast.AugAssign) -> None:
        old, more = self.value(node.target), self.value(node.value)
        items = old.numbered if isinstance(old, Instance) else old
        if isinstance(node.op, ast.Add) and isinstance(items, Items):
            self.extend(items, more)
        else:
            self.assign(node.target, self.binary(SIGNS[type(node.op)], old, more))

    def unrolled(self, values: Any) -> list[Any] | None:
        items = self.fixed(values)
        return items if items is not None and len(items) <= MOST_UNROLLED_TURNS else None

    def loop_over(self, values: Any) -> tuple[Loop, Any]:
        """A loop whose one turn stands for all, and its item."""
        if isinstance(values, Record):
            values = formula("keys", values)
        loop = Loop(variable(), self.length(values))
        with self.under(loop):
            return loop, self.item(values, loop.index)

    def run_turn(self, statements: list[ast.stmt]) -> None:
        self.run_all(statements)
        self.frame.variables.pop(CONTINUED, None)

    def run_loop(self, node: ast.For) -> None:
        def turn(item: Any) -> None:
            self.assign(node.target, item)
            self.run_turn(node.body)

        values = self.value(node.iter)
        if (items := self.unrolled(values)) is not None:
            for item in items:
                turn(item)
        else:
            self.run_all_turns(node, values, turn)
        self.frame.variables.pop(BROKE, None)

    def rebound(self, loop: ast.For) -> list[str]:
        """The variables that a loop gives new values. An object that it only changes is none."""
        variables = self.frame.variables
        extended = [each.target for each in ast.walk(loop) if isinstance(each, ast.AugAssign)]
        names = [
            name.id
            for name in assigned_names(loop)
            if name not in extended or not isinstance(variables.get(name.id), Items)
        ]
        for node in ast.walk(loop):
            match node:
                case ast.Subscript(value=ast.Name(id=name), ctx=ast.Store()):
                    is_replaced = isinstance(variables.get(name), Formula | Items | Choice)
                case ast.Attribute(value=ast.Name(id=name), attr="append" | "extend" | "update"):
                    is_replaced = isinstance(variables.get(name), Formula)
                case _:
                    continue
            names += [name] if is_replaced and is_data(variables[name]) else []
        return list(dict.fromkeys(names))

    def run_all_turns(self, node: ast.For, values: Any, turn: Callable[[Any], None]) -> None:
        variables = self.frame.variables
        loop, item = self.loop_over(values)
        may_return = any(isinstance(each, ast.Return) for each in ast.walk(node))
        ends_early = may_return or any(isinstance(each, ast.Break) for each in ast.walk(node))
        before = {name: variables.get(name, False) for name in (RETURNED, RESULT)}
        firsts = {name: self.narrowed(variables.get(name, ABSENT)) for name in self.rebound(node)}
        links = {
            name: carried(loop.index) if is_data(first) and not ends_early else unknown()
            for name, first in firsts.items()
        }
        for name, link in links.items():
            self.write(name, link)
        with self.under(*([branch(unknown(), True)] if ends_early else []), loop):
            turn(item)
        for name, link in links.items():
            RECURRENCES[link] = (lower(firsts[name]), lower(self.read(name)))
            self.write(name, formula("at", loop.index, loop.count, link))
        if may_return:
            variables |= before
            with self.under(branch(unknown(), True)):
                self.write(RESULT, unknown())
                self.write(RETURNED, True)

    # Expressions

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant():
                return node.value
            case ast.Name():
                return self.read(node.id)
            case ast.Attribute():
                return self.attribute(self.value(node.value), node.attr)
            case ast.Subscript(slice=ast.Slice() as cut):
                bounds = [each and self.value(each) for each in (cut.lower, cut.upper, cut.step)]
                return self.part(self.value(node.value), (bounds[0], bounds[1], bounds[2]))
            case ast.Subscript():
                return self.item(self.value(node.value), self.value(node.slice))
            case ast.Call():
                return self.evaluate_call(node)
            case ast.BinOp():
                return self.evaluate_binary(node)
            case ast.UnaryOp(op=ast.Not()):
                return negation(self.truth(self.value(node.operand)))
            case ast.UnaryOp(op=ast.USub()):
                return self.binary("*", self.value(node.operand), -1)
            case ast.BoolOp():
                return self.short_circuit(isinstance(node.op, ast.And), node.values)
            case ast.Compare():
                return self.compare(self.value(node.left), node.ops, node.comparators)
            case ast.IfExp():
                return self.either(
                    self.value(node.test),
                    lambda: self.value(node.body),
                    lambda: self.value(node.orelse),
                )
            case ast.NamedExpr():
                self.assign(node.target, value := self.value(node.value))
                return value
            case ast.Tuple():
                return self.sequence(self.values(node.elts))
            case ast.List():
                return self.new_items(self.values(node.elts))
            case ast.Set():
                return self.call(set, [self.new_items(self.values(node.elts))])
            case ast.Dict():
                keys = [key and (self.value(key),) for key in node.keys]
                return self.record(list(zip(keys, node.values, strict=True)))
            case ast.ListComp() | ast.GeneratorExp():
                return self.comprehension(node.generators, node.elt)
            case ast.DictComp():
                pair = ast.Tuple([node.key, node.value])
                return self.call(dict, [self.comprehension(node.generators, pair)])
            case ast.JoinedStr():
                pieces = [self.call(str, [self.value(each)]) for each in node.values]
                return functools.reduce(functools.partial(self.binary, "+"), pieces, "")
            case ast.FormattedValue() if node.format_spec is None:
                return self.value(node.value)
            case ast.Lambda():
                return Closure(node, self.frame)
        return unknown()

    def values(self, nodes: list[ast.expr]) -> list[Any]:
        values = []
        for node in nodes:
            if not isinstance(node, ast.Starred):
                values.append(self.value(node))
                continue
            several = self.value(node.value)
            items = self.fixed(several)
            values += [Spread(several)] if items is None else items
        return values

    def record(self, members: list[tuple[Any, ast.expr]]) -> Record:
        """Each key is a tuple of one value, or None for `**`."""
        record = Record(self.guards)
        for key, node in members:
            if key is None:
                self.merge(record, self.value(node))
            elif is_plain(key):
                record.entries[key[0]] = self.value(node)
            else:
                self.merge(record, formula("dict", [[key[0], self.value(node)]]))
        return record

    def merge(self, record: Record, more: Any) -> None:
        """`record.update(more)`."""

        def add(each: Any) -> None:
            if isinstance(each, Record) and each.base is None:
                for key, value in each.entries.items():
                    self.with_item(record, key, self.otherwise(value, self.item(record, key)))
                return
            is_fresh = record.base is None and not record.entries
            if isinstance(each, Record) and is_fresh and not self.since(record.made_under):
                record.base, record.entries = each.base, dict(each.entries)
                return
            modules = {key: value for key, value in record.entries.items() if not is_data(value)}
            merged = each if is_fresh else formula("merge", record, each)
            guards = self.since(record.made_under)
            record.base = lower(self.overwritten(record, merged, guards))
            record.entries = modules

        self.each(more, add)

    def evaluate_binary(self, node: ast.BinOp) -> Any:
        if isinstance(node.op, ast.BitXor):
            truths = [self.call(bool, [self.value(each)]) for each in (node.left, node.right)]
            return negation(self.truth(self.binary("==", *truths)))
        if isinstance(node.op, ast.BitOr):
            left = self.value(node.left)
            if inspect.isclass(left):
                return (left, self.value(node.right))
            return self.record([(None, node.left), (None, node.right)])
        return self.binary(SIGNS[type(node.op)], self.value(node.left), self.value(node.right))

    def short_circuit(self, is_and: bool, nodes: list[ast.expr]) -> Any:
        first = self.value(nodes[0])
        if len(nodes) == 1:
            return first
        go_on, stop = (lambda: self.short_circuit(is_and, nodes[1:])), (lambda: first)
        return self.either(first, go_on, stop) if is_and else self.either(first, stop, go_on)

    def compare(self, a: Any, signs: list[ast.cmpop], nodes: list[ast.expr]) -> Any:
        b = self.value(nodes[0])
        match signs[0]:
            case ast.Is() | ast.IsNot():
                result = self.are_identical(a, b)
            case ast.In() | ast.NotIn():
                result = self.contains(b, a)
            case ast.Eq() | ast.NotEq():
                result = self.binary("==", a, b)
            case ast.Lt() | ast.LtE():
                result = self.binary("<" if isinstance(signs[0], ast.Lt) else "<=", a, b)
            case _:
                result = self.binary("<" if isinstance(signs[0], ast.Gt) else "<=", b, a)
        result = self.truth(result)
        if isinstance(signs[0], ast.IsNot | ast.NotIn | ast.NotEq):
            result = negation(result)
        if len(signs) == 1:
            return result
        return self.either(result, lambda: self.compare(b, signs[1:], nodes[1:]), lambda: False)

    def comprehension(self, generators: list[ast.comprehension], element: ast.expr) -> Items:
        items = self.new_items()

        def generate(rest: list[ast.comprehension]) -> None:
            if not rest:
                self.append(items, self.value(element))
                return

            def turn(item: Any) -> None:
                with self.inside(Frame(self.guards, self.frame.function, self.frame)):
                    self.assign(rest[0].target, item)
                    passes = self.short_circuit(True, rest[0].ifs) if rest[0].ifs else True
                    self.either(passes, lambda: generate(rest[1:]), lambda: None)

            values = self.value(rest[0].iter)
            if (fixed := self.unrolled(values)) is not None:
                for item in fixed:
                    turn(item)
                return
            loop, item = self.loop_over(values)
            with self.under(loop):
                turn(item)

        generate(generators)
        return items

    def evaluate_call(self, node: ast.Call) -> Any:
        if isinstance(node.func, ast.Name) and node.func.id == "super":
            after = self.value(node.args[0]) if node.args else self.read("__class__")
            return Super(after, self.read("self"))
        arguments = self.values(node.args)
        keywords = self.record([(k.arg and (k.arg,), k.value) for k in node.keywords])
        if not isinstance(node.func, ast.Attribute):
            return self.call(self.value(node.func), arguments, keywords)
        place, name = node.func.value, node.func.attr

        def call_on(owner: Any) -> Any:
            result, changed = self.call_method(owner, name, arguments, keywords)
            if changed is not owner:
                self.assign(place, changed)
            return result

        return self.each(self.value(place), call_on)
