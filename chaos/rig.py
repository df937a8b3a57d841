"""One deployment of an application: its settings, its ledger and its processes."""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from celery import Celery

from celery_sagas import Sagas
from chaos.ledger import Ledger
from chaos.traps import Traps


@dataclass
class Rig:
    """What every process needs to build the same application."""

    builder: str  # "module:function", which takes the rig and returns its Sagas.
    folder: Path
    database_url: str
    broker_url: str
    settings: dict[str, Any] = field(default_factory=dict)
    patch: str | None = None  # "module:function", which each process calls before building.
    patch_arguments: tuple[str, ...] = ()

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.database_url)

    @cached_property
    def traps(self) -> Traps:
        return Traps(self.folder)

    def build(self) -> Sagas:
        if self.patch:
            pkgutil.resolve_name(self.patch)(*self.patch_arguments)
        return pkgutil.resolve_name(self.builder)(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


def run_worker(rig: Rig, name: str, *options: str) -> None:
    start_worker(rig.build().app, name, *options)


def start_worker(app: Celery, name: str, *options: str) -> None:
    app.set_default()
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    app.worker_main(["worker", f"--hostname={name}@localhost", "--concurrency=2", *quiet, *options])
