"""The syntax tree of a function that has no source, as at Python's prompt, if it has no branch or loop either."""

import ast
import dis
from types import CodeType
from typing import Any

# They prepare a call, or the frame, and leave no value of the program's on the stack.
_IDLE = ("COPY_FREE_VARS", "EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL", "RESUME")
_LOADS = ("LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_GLOBAL")
_OPERATORS = {"+": ast.Add, "-": ast.Sub, "*": ast.Mult, "/": ast.Div, "//": ast.FloorDiv, "**": ast.Pow}


def decompiled(code: CodeType) -> ast.FunctionDef | None:
    """None for any instruction that is not known here."""
    stack: list[Any] = []
    body: list[ast.stmt] = []
    keywords: tuple[str, ...] = ()

    def pop(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    for one in dis.get_instructions(code):
        name, value = one.opname, one.argval
        if name in _LOADS:
            stack.append(ast.Name(value))
        elif name == "LOAD_CONST" and not isinstance(value, CodeType):
            stack.append(ast.Constant(value))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            stack.append(ast.Attribute(stack.pop(), value))
        elif name == "BINARY_SUBSCR":
            stack.append(ast.Subscript(*pop(2)))
        elif name in ("BUILD_TUPLE", "BUILD_LIST"):
            stack.append((ast.Tuple if name == "BUILD_TUPLE" else ast.List)(pop(value)))
        elif name == "BINARY_OP" and (kind := _OPERATORS.get(one.argrepr.removesuffix("="))):
            left, right = pop(2)
            stack.append((ast.AugAssign if one.argrepr.endswith("=") else ast.BinOp)(left, kind(), right))
        elif name == "KW_NAMES":
            keywords = code.co_consts[one.arg or 0]
        elif name in ("CALL", "CALL_FUNCTION", "CALL_METHOD"):
            named = list(map(ast.keyword, keywords, pop(len(keywords))))
            function, *arguments = pop(1 + value - len(keywords))
            stack.append(ast.Call(function, arguments, named))
            keywords = ()
        elif name == "STORE_FAST" and len(stack) == 1:
            result = stack.pop()
            body.append(result if isinstance(result, ast.AugAssign) else ast.Assign([ast.Name(value)], result))
        elif name in ("POP_TOP", "RETURN_VALUE") and len(stack) == 1:
            body.append((ast.Expr if name == "POP_TOP" else ast.Return)(stack.pop()))
        elif name not in _IDLE:
            return None
    tree = ast.parse("def function(): pass").body[0]
    assert isinstance(tree, ast.FunctionDef)
    tree.body, tree.lineno = body, code.co_firstlineno
    return ast.fix_missing_locations(tree)
