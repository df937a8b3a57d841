"""Telling whether a workflow's code is in clean-up, which an abort or a lost race lets finish.

Clean-up is a ``finally`` block, an ``except`` block that always ends by raising, or the exit of an
``async with``. A frame does not say which block it is in, so the source is read. A function whose
source cannot be found is taken to have no clean-up.
"""

import ast
import linecache
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import FrameType


def is_clean_up(frames: Iterable[FrameType]) -> bool:
    for frame in frames:
        code = frame.f_code
        lines = _lines_by_function(code.co_filename).get((code.co_name, code.co_firstlineno), ())
        if code.co_name == "__aexit__" or frame.f_lineno in lines:
            return True
    return False


def running_frames(coroutine: object) -> Iterator[FrameType]:
    """A coroutine that is running does not show what it awaits, so the stack is read."""
    top = getattr(coroutine, "cr_frame", None)
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = None if frame is top else frame.f_back


@lru_cache(maxsize=1024)
def _lines_by_function(file: str) -> dict[tuple[str, int], frozenset[int]]:
    """Return the lines of clean-up of each coroutine function, by its name and first line."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return {}
    return {
        (each.name, _first_line(each)): frozenset(_lines_in(each))
        for each in ast.walk(tree)
        if isinstance(each, ast.AsyncFunctionDef)
    }


def _first_line(function: ast.AsyncFunctionDef) -> int:
    return min((each.lineno for each in function.decorator_list), default=function.lineno)


def _lines_in(function: ast.AST) -> Iterator[int]:
    for node in ast.walk(function):
        is_raising = isinstance(node, ast.ExceptHandler) and _always_raises(node)
        for statement in getattr(node, "body" if is_raising else "finalbody", ()):
            yield from range(statement.lineno, statement.end_lineno + 1)


def _always_raises(handler: ast.ExceptHandler) -> bool:
    may_leave = any(isinstance(e, ast.Return | ast.Break | ast.Continue) for e in ast.walk(handler))
    return isinstance(handler.body[-1], ast.Raise) and not may_leave
