"""Context variables that belong to one coroutine of a workflow, as they would to an asyncio task.

Otherwise a ``with decimal.localcontext():`` around an await would stay in force for every other
saga that the worker handles meanwhile.
"""

from collections.abc import Callable
from contextvars import Context, ContextVar, Token, copy_context
from typing import Any, TypeVar

_T = TypeVar("_T")


class Variables:
    __slots__ = ("_lent", "_own")

    def __init__(self, own: Context | None = None) -> None:
        self._own = Context() if own is None else own
        # The worker's values that were lent to the code, with the tokens that take them back.
        self._lent: dict[ContextVar[Any], tuple[Any, Token[Any]]] = {}

    def copy(self) -> "Variables":
        return Variables(self._own.copy())

    def run(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Run the workflow's code. Where it has set nothing, it sees the worker's values."""
        return self._own.run(self._lending, copy_context(), function, arguments)

    def show(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Run a step in the worker's context, with what the workflow's code has set."""
        tokens = [variable.set(value) for variable, value in self._own.items()]
        try:
            return function(*arguments)
        finally:
            for token in tokens:
                token.var.reset(token)

    def _lending(self, workers: Context, function: Callable[..., _T], arguments: Any) -> _T:
        for variable, value in workers.items():
            if variable not in self._own:
                self._lent[variable] = value, variable.set(value)
        try:
            return function(*arguments)
        finally:
            for variable, (value, token) in list(self._lent.items()):
                if self._own[variable] is value:
                    variable.reset(token)
                    del self._lent[variable]
