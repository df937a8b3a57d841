"""Finding the sagas in the modules that ``sagas_modules`` names."""

import importlib
import inspect
import os
import sys
from collections.abc import Iterator
from types import ModuleType

from celery_sagas.api.decorators import marks
from celery_sagas.api.errors import ConfigurationError
from celery_sagas.api.saga import Saga
from celery_sagas.api.workflow import Workflow


def sagas_in(module_name: str) -> Iterator[type[Saga]]:
    """The sagas and workflows that a module defines, or imports from a module beside it."""
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise ConfigurationError(
            f'sagas_modules names "{module_name}", which cannot be imported: {error}.'
        ) from None
    for member in list(vars(module).values()):
        cls = member.__saga__ if type(member) is Workflow else member
        if (
            isinstance(cls, type)
            and Saga in cls.__mro__[1:]
            and _is_near(cls.__module__, module)
            and not _is_only_a_base(cls)
        ):
            yield cls


def _is_near(name: str, module: ModuleType) -> bool:
    """Return whether the module ``name`` is in the package or the directory of ``module``.

    A saga from another package may be another endpoint's, which is imported only to be named.
    """
    package = module.__name__.rpartition(".")[0] or module.__name__
    files = (getattr(each, "__file__", None) or "" for each in (module, sys.modules.get(name)))
    return f"{name}.".startswith(f"{package}.") or len(set(map(os.path.dirname, files))) == 1


def _is_only_a_base(cls: type[Saga]) -> bool:
    starts = any(
        mark.role == "starts"
        for base in cls.__mro__
        for member in vars(base).values()
        if inspect.isfunction(member)
        for mark in marks(member)
    )
    return bool(cls.__subclasses__()) and not (cls.__key_fields__ and starts)
