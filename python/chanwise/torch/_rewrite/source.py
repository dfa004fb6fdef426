"""The syntax tree of a function, from its source where that is still what the function runs."""

import ast
import dis
import functools
import linecache
import warnings
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from chanwise.torch._rewrite.bytecode import decompiled

Definition = ast.FunctionDef | ast.Lambda

_NAMING = {*dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hasconst, *dis.hascompare}


def definition_of(function: FunctionType) -> Definition | None:
    code = function.__code__
    return _definition(code, "".join(linecache.getlines(code.co_filename, function.__globals__)))


@functools.lru_cache(maxsize=4096)
def _definition(code: CodeType, text: str) -> Definition | None:
    candidates = _definitions_in(text).get((code.co_name, code.co_firstlineno), [])
    return next((tree for compiled, tree in candidates if _essence(compiled) == _essence(code)), None) or decompiled(
        code
    )


@functools.lru_cache(maxsize=64)
def _definitions_in(text: str) -> dict[tuple[str, int], list[tuple[CodeType, Definition]]]:
    """By name and first line, which several lambdas may share."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # importing the file has shown them
            root = ast.parse(text)
            module = compile(root, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError:
        return {}
    codes, trees = defaultdict(list), defaultdict(list)
    for code in _nested(module):
        codes[code.co_name, code.co_firstlineno].append(code)
    for tree in sorted((one for one in ast.walk(root) if isinstance(one, Definition)), key=lambda one: one.col_offset):
        first = [*getattr(tree, "decorator_list", ()), tree][0]
        trees[getattr(tree, "name", "<lambda>"), first.lineno].append(tree)
    return {key: list(zip(codes[key], one, strict=True)) for key, one in trees.items() if len(codes[key]) == len(one)}


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _essence(code: CodeType) -> list[Any]:
    """Its operands in order. The instructions themselves depend on what else was compiled with it, as in a notebook."""
    return [
        _essence(one.argval) if isinstance(one.argval, CodeType) else one.argval
        for one in dis.get_instructions(code)
        if one.opcode in _NAMING or one.opname == "BINARY_OP"
    ]
