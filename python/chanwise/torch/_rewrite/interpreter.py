"""Follows the statements of one function, and tells a recorder what they do.

A value is a node if only running the code would give it, and otherwise itself. Where a node decides the path, both are
followed. Syntax that is not listed here raises `Unreadable`.
"""

import ast
import builtins
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any

from torch import fx

from chanwise.torch._rewrite.source import Definition
from chanwise.torch._rewrite.values import Display, Unreadable, origins_of

if TYPE_CHECKING:
    from chanwise.torch._rewrite.recorder import Recorder

Scope = dict[str, Any]

_ARITHMETIC: dict[type, str] = (
    {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"}
    | {ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift"}
    | {ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"}
)
_OPERATORS: dict[Any, Any] = (
    {kind: getattr(operator, f"__{name}__") for kind, name in _ARITHMETIC.items()}
    | {ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert}
    | {ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.is_, ast.IsNot: operator.is_not}
    | {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
)


class Frame:
    def __init__(self, recorder: "Recorder", function: FunctionType, tree: Definition, scope: Scope) -> None:
        self.recorder, self.function, self.tree, self.scope = recorder, function, tree, scope
        self.line, self.first = tree.lineno, next(iter(scope.values()), None)
        self.captured, self.callees = _names_in(tree)
        self.enclosed: set[str] = set()  # the variables of functions that have been followed, but may run later
        self.is_reached = True
        self.results: list[Any] = []
        self.yielded: list[Any] = []
        self.breaks: list[Scope] = []
        self.continues: list[Scope] = []
        self.assigned: list[tuple[str, Any]] = []

    def run(self) -> Any:
        if isinstance(self.tree, ast.Lambda):
            return self.value(self.tree.body)
        self.block(self.tree.body)
        if self.yielded:
            return self.recorder.unknown(*self.yielded, *self.results)
        return self.recorder.merge([*self.results, *([None] if self.is_reached else [])])

    # Paths

    def block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            if self.is_reached:
                self.value(statement)

    def value(self, tree: Any) -> Any:
        if tree is None:
            return None
        self.line = tree.lineno
        if (visit := getattr(self, f"on_{type(tree).__name__}", None)) is None:
            raise Unreadable(f"it has a {type(tree).__name__}")
        return visit(tree)

    def either(self, truth: bool | None, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        if truth is not None:
            return yes() if truth else no()
        self.recorder.fork("its path depends on a value")
        before, ends, values = self.scope, [], []
        for side in (yes, no):
            self.scope, self.is_reached = dict(before), True
            values.append(side())
            ends += self.leave()
        self.meet(ends)
        return self.recorder.merge(values)

    def leave(self) -> list[Scope]:
        """Ends this path, and gives its variables if it was still going."""
        scopes, self.is_reached = [dict(self.scope)] if self.is_reached else [], False
        return scopes

    def meet(self, scopes: list[Scope]) -> None:
        names = dict.fromkeys(name for scope in scopes for name in scope)
        self.scope = {name: self.recorder.merge([one[name] for one in scopes if name in one]) for name in names}
        self.is_reached = bool(scopes)

    def loop(self, iterable: Any, target: ast.expr | None, body: Callable[[], Any], rest: list[ast.stmt]) -> None:
        outer, self.breaks, ends = (self.breaks, self.continues), [], list[Scope]()
        items = self.recorder.items_of(iterable)
        for item in self.rounds(iterable, ends) if items is None else items:
            if self.is_reached:
                self.continues = []
                if target is not None:
                    self.assign(target, item)
                body()
                self.meet(self.leave() + self.continues)
        self.meet(ends + self.leave())
        breaks, (self.breaks, self.continues) = self.breaks, outer
        self.block(rest)
        self.meet(self.leave() + breaks)

    def rounds(self, iterable: Any, ends: list[Scope]) -> Iterator[fx.Node]:
        """Of a loop of unknown length. Each meets what those before have left, until that is nothing new."""
        self.recorder.fork("it has a loop of unknown length")
        before = None
        for count in itertools.count():
            ends += self.leave()
            self.meet(ends)
            origins = {name: origins_of(value) for name, value in self.scope.items()}
            if count > 1 and origins == before:
                return
            if count > len(origins) + 2:
                raise Unreadable("it has a loop that makes new layers or functions")
            before = origins
            yield self.recorder.item_of(iterable)

    def truth(self, tree: ast.expr) -> bool | None:
        return self.recorder.truth(self.value(tree))

    # Statements

    def on_Expr(self, tree: ast.Expr) -> None:
        self.value(tree.value)

    def on_Pass(self, _: ast.Pass) -> None:
        pass

    def on_Return(self, tree: ast.Return) -> None:
        self.results.append(self.value(tree.value))
        self.leave()

    def on_Break(self, _: ast.Break) -> None:
        self.breaks += self.leave()

    def on_Continue(self, _: ast.Continue) -> None:
        self.continues += self.leave()

    def on_Raise(self, tree: ast.Raise) -> None:
        self.recorder.fork("it raises an error")
        self.value(tree.exc)
        self.leave()

    def on_Assert(self, tree: ast.Assert) -> None:
        if not self.truth(tree.test):
            self.recorder.fork("it has an assertion")

    def on_If(self, tree: ast.If) -> None:
        self.either(self.truth(tree.test), lambda: self.block(tree.body), lambda: self.block(tree.orelse))

    def on_For(self, tree: ast.For) -> None:
        self.loop(self.value(tree.iter), tree.target, lambda: self.block(tree.body), tree.orelse)

    def on_While(self, tree: ast.While) -> None:
        self.truth(tree.test)
        test = ast.copy_location(ast.If(tree.test, [], []), tree)
        self.loop(self.recorder.unknown(), None, lambda: self.block([*tree.body, test]), tree.orelse)

    def on_With(self, tree: ast.With) -> None:
        self.recorder.fork("it has a with statement")
        with self.recorder.region():
            for item in tree.items:
                manager = self.recorder.unknown(self.value(item.context_expr))
                if item.optional_vars is not None:
                    self.assign(item.optional_vars, manager)
            self.block(tree.body)

    def on_Try(self, tree: ast.Try) -> None:
        self.recorder.fork("it has a try statement")
        before, count = dict(self.scope), len(self.assigned)
        with self.recorder.region():
            self.block(tree.body)
        interrupted = [before, *({name: value} for name, value in self.assigned[count:])]
        self.block(tree.orelse)
        ends = self.leave()
        for handler in tree.handlers:
            self.meet(interrupted)
            self.scope[handler.name or ""] = self.recorder.unknown()
            self.block(handler.body)
            ends += self.leave()
        self.meet(ends + (interrupted if tree.finalbody else []))
        self.block(tree.finalbody)
        self.is_reached &= bool(ends)

    def on_Assign(self, tree: ast.Assign) -> None:
        value = self.value(tree.value)
        for target in tree.targets:
            self.assign(target, value)

    def on_AnnAssign(self, tree: ast.AnnAssign) -> None:
        if tree.value is not None:
            self.assign(tree.target, self.value(tree.value))

    def on_AugAssign(self, tree: ast.AugAssign) -> None:
        if not isinstance(tree.target, ast.Name):
            self.recorder.fork("it changes an attribute or an item")  # whose owner is evaluated twice here
        update = getattr(operator, f"i{_ARITHMETIC[type(tree.op)]}")
        self.assign(tree.target, self.apply(update, self.value(tree.target), self.value(tree.value)))

    def on_Delete(self, tree: ast.Delete) -> None:
        for target in tree.targets:
            if not isinstance(target, ast.Name):
                self.recorder.fork("it deletes an attribute or an item")
                self.assign(target, None)

    def on_Import(self, tree: ast.Import | ast.ImportFrom) -> None:
        self.recorder.fork("it imports")
        self.scope |= {(one.asname or one.name).partition(".")[0]: self.recorder.unknown() for one in tree.names}

    on_ImportFrom = on_Import

    def on_FunctionDef(self, tree: ast.FunctionDef) -> None:
        self.scope[tree.name] = self.on_Lambda(tree)

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.scope[target.id] = value
            self.assigned.append((target.id, value))
            if target.id in self.enclosed:
                self.recorder.store(None, target.id, value)
            elif target.id in self.captured:
                self.recorder.unknown(value)
        elif isinstance(target, ast.Attribute):
            self.recorder.fork("it sets an attribute")
            self.recorder.store(self.value(target.value), target.attr, value)
        elif isinstance(target, ast.Subscript):
            self.apply(operator.setitem, self.value(target.value), self.value(target.slice), value)
        elif isinstance(target, ast.Tuple | ast.List):
            items = self.recorder.parts_of(value, len(target.elts))
            if items is None or len(items) != len(target.elts) or _has_star(target.elts):
                self.recorder.fork("it unpacks a value")
                items = [self.recorder.item_of(value) for _ in target.elts]
            for one, item in zip(target.elts, items, strict=True):
                self.assign(one.value if isinstance(one, ast.Starred) else one, item)

    # Expressions

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.recorder.call(function, arguments, {})

    def on_Yield(self, tree: ast.Yield | ast.YieldFrom) -> Any:
        self.recorder.fork("it is a generator")
        value = self.value(tree.value)
        self.yielded.append(value if isinstance(tree, ast.Yield) else self.recorder.item_of(value))
        return self.recorder.call(self.recorder.unknown(), (), {})  # its consumer runs here

    on_YieldFrom = on_Yield

    def on_Constant(self, tree: ast.Constant) -> Any:
        return tree.value

    def on_Name(self, tree: ast.Name) -> Any:
        name, code = tree.id, self.function.__code__
        if name in self.scope:
            return self.scope[name]
        if name in code.co_freevars and self.function.__closure__:
            return self.recorder.attribute(self.function.__closure__[code.co_freevars.index(name)], "cell_contents")
        if name not in code.co_varnames + code.co_cellvars:
            if name in self.function.__globals__:
                return self.recorder.global_value(self.function.__globals__, name)
            if hasattr(builtins, name):
                return getattr(builtins, name)
        self.recorder.fork(f"{name} is not defined")
        return self.recorder.unknown()

    def on_NamedExpr(self, tree: ast.NamedExpr) -> Any:
        self.assign(tree.target, value := self.value(tree.value))
        return value

    def on_Attribute(self, tree: ast.Attribute) -> Any:
        if tree.attr.startswith("__") and not tree.attr.endswith("__"):
            raise Unreadable(f"it uses the private name {tree.attr}")
        return self.recorder.attribute(self.value(tree.value), tree.attr)

    def on_Subscript(self, tree: ast.Subscript) -> Any:
        return self.apply(operator.getitem, self.value(tree.value), self.value(tree.slice))

    def on_Slice(self, tree: ast.Slice) -> slice:
        return slice(*map(self.value, (tree.lower, tree.upper, tree.step)))

    def on_BinOp(self, tree: ast.BinOp) -> Any:
        return self.apply(_OPERATORS[type(tree.op)], self.value(tree.left), self.value(tree.right))

    def on_UnaryOp(self, tree: ast.UnaryOp) -> Any:
        value = self.value(tree.operand)
        return self.negation(value) if isinstance(tree.op, ast.Not) else self.apply(_OPERATORS[type(tree.op)], value)

    def negation(self, value: Any) -> Any:
        truth = self.recorder.truth(value)
        return self.apply(operator.not_, value) if truth is None else not truth

    def on_BoolOp(self, tree: ast.BoolOp, index: int = 0) -> Any:
        value = self.value(tree.values[index])
        if index + 1 == len(tree.values):
            return value
        sides = [lambda: self.on_BoolOp(tree, index + 1), lambda: value]
        return self.either(self.recorder.truth(value), *(sides if isinstance(tree.op, ast.And) else sides[::-1]))

    def on_IfExp(self, tree: ast.IfExp) -> Any:
        return self.either(self.truth(tree.test), lambda: self.value(tree.body), lambda: self.value(tree.orelse))

    def on_Compare(self, tree: ast.Compare) -> Any:
        left, right, kind = self.value(tree.left), self.value(tree.comparators[0]), type(tree.ops[0])
        if kind in (ast.In, ast.NotIn):
            result = self.apply(operator.contains, right, left)
            result = result if kind is ast.In else self.negation(result)
        else:
            result = self.apply(_OPERATORS[kind], left, right)
        if len(tree.ops) == 1:
            return result
        self.recorder.fork("it has a chain of comparisons")
        return self.recorder.unknown(result, *map(self.value, tree.comparators[1:]))

    def on_JoinedStr(self, tree: ast.JoinedStr) -> Any:
        return functools.reduce(functools.partial(self.apply, operator.add), map(self.value, tree.values), "")

    def on_FormattedValue(self, tree: ast.FormattedValue) -> Any:
        value = self.value(tree.value)
        if tree.conversion >= 0:
            value = self.apply({"s": str, "r": repr, "a": ascii}[chr(tree.conversion)], value)
        return self.apply(format, value, self.value(tree.format_spec) or "")

    def on_Tuple(self, tree: ast.Tuple) -> Any:
        items, others = self.spread(tree.elts)
        return self.recorder.unknown(*items, *others) if others else items

    def on_List(self, tree: ast.List | ast.Set) -> Any:
        items, others = self.spread(tree.elts)
        return self.recorder.unknown(*items, *others) if others else Display(list(items))

    def on_Set(self, tree: ast.Set) -> Any:
        return self.apply(set, self.on_List(tree))

    def on_Dict(self, tree: ast.Dict) -> Any:
        pairs = tuple((self.value(key), self.value(value)) for key, value in zip(tree.keys, tree.values, strict=True))
        if None in tree.keys:
            self.recorder.fork("it unpacks a value")
        return self.apply(dict, pairs)

    def spread(self, trees: list[ast.expr]) -> tuple[tuple[Any, ...], list[Any]]:
        """The values of a list of expressions, as far as their positions are known, and what the others may be."""
        known: list[Any] = []
        others: list[Any] = []
        for tree in trees:
            if not isinstance(tree, ast.Starred):
                (others or known).append(self.value(tree))
            elif (items := self.recorder.items_of(value := self.value(tree.value))) is not None:
                (others or known).extend(items)
            else:
                self.recorder.fork("it unpacks a value")
                *first, rest = (value.meta.get("arguments") if isinstance(value, fx.Node) else None) or [
                    self.recorder.item_of(value)
                ]
                (others or known).extend(first)
                others.append(rest)
        return tuple(known), others

    def on_ListComp(self, tree: ast.ListComp | ast.GeneratorExp | ast.SetComp | ast.DictComp) -> Any:
        items: list[Any] = []

        def clause(generators: list[ast.comprehension], tests: list[ast.expr]) -> None:
            if tests:
                self.either(self.truth(tests[0]), lambda: clause(generators, tests[1:]), lambda: None)
            elif generators:
                first, *others = generators
                self.loop(self.value(first.iter), first.target, lambda: clause(others, first.ifs), [])
            elif isinstance(tree, ast.DictComp):
                items.append((self.value(tree.key), self.value(tree.value)))
            else:
                items.append(self.value(tree.elt))

        if isinstance(tree, ast.GeneratorExp) and not hasattr(tree, "is_consumed"):
            self.recorder.fork("it has a generator")
        before, forks = dict(self.scope), self.recorder.forks
        clause(tree.generators, [])
        own = {name for one in tree.generators for name in _names_under([one.target])}
        self.scope = {name: value for name, value in self.scope.items() if name not in own}
        self.scope |= {name: before[name] for name in own & before.keys()}
        return Display(items) if self.recorder.forks == forks else self.recorder.unknown(*items)

    on_GeneratorExp = on_ListComp

    def on_SetComp(self, tree: ast.SetComp) -> Any:
        return self.apply(set, self.on_ListComp(tree))

    def on_DictComp(self, tree: ast.DictComp) -> Any:
        return self.apply(dict, self.on_ListComp(tree))

    def on_Lambda(self, tree: Definition) -> Any:
        """Follows the body once, here, with unknown arguments."""
        self.recorder.fork("it defines a function")
        names = [one.arg for one in ast.walk(tree.args) if isinstance(one, ast.arg)]
        defaults = [self.value(one) for one in (*tree.args.defaults, *tree.args.kw_defaults)]
        for name in self.captured & self.scope.keys():
            self.recorder.unknown(self.scope[name])
        self.enclosed |= _names_under([tree]) - set(names)
        scope = self.scope | {name: self.recorder.unknown(*defaults) for name in names}
        function = self.recorder.unknown(self.recorder.follow(Frame(self.recorder, self.function, tree, scope)))
        function.meta["is_code"] = True
        return function

    def on_Call(self, tree: ast.Call) -> Any:
        is_method = isinstance(tree.func, ast.Attribute)
        receiver = self.value(tree.func.value if isinstance(tree.func, ast.Attribute) else tree.func)
        arguments, others = self.spread(tree.args)
        keywords = {}
        for keyword in tree.keywords:
            value = self.value(keyword.value)
            if keyword.arg is not None:
                keywords[keyword.arg] = value
            elif isinstance(value, Display) and isinstance(value.content, dict):
                keywords |= value.content
            else:
                self.recorder.fork("it unpacks a value")
                others.append(self.recorder.item_of(value))
        self.line = tree.lineno
        if others:
            arguments, keywords = (*arguments, self.recorder.several(*others, *keywords.values())), {}
        if receiver is super and not is_method and not arguments:
            arguments = self.on_Name(ast.Name("__class__")), self.first
        if isinstance(tree.func, ast.Attribute):
            return self.recorder.call_method(receiver, tree.func.attr, arguments, keywords)
        return self.recorder.call(receiver, arguments, keywords)


@functools.lru_cache(maxsize=4096)
def _names_in(tree: Definition) -> tuple[set[str], set[str]]:
    """The variables that code which runs later may read, and the names that are called."""
    calls = [one for one in ast.walk(tree) if isinstance(one, ast.Call)]
    for call in calls:
        if getattr(call.func, "id", "") in ("sum", "list", "tuple") and call.args:
            vars(call.args[0])["is_consumed"] = True
    deferred = (one for one in ast.walk(tree) if isinstance(one, Definition | ast.GeneratorExp) and one is not tree)
    captured = _names_under(one for one in deferred if not hasattr(one, "is_consumed"))
    return captured, {getattr(call.func, "attr", None) or getattr(call.func, "id", "") for call in calls}


def _names_under(trees: Iterable[ast.AST]) -> set[str]:
    return {one.id for tree in trees for one in ast.walk(tree) if isinstance(one, ast.Name)}


def _has_star(trees: list[ast.expr]) -> bool:
    return any(isinstance(one, ast.Starred) for one in trees)
