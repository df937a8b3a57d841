"""The patches hold only for upstream code that has been checked against them."""

import ast
import configparser
import inspect
import re
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from celery_sagas.broker import patches
from tests.broker import upstream
from tests.support.site import ROOT

PACKAGES = sorted({upstream.package_of(name) for name in upstream.NAMES})


@pytest.mark.parametrize("patch", upstream.RELIED_ON)
def test_the_code_that_a_patch_relies_on_is_unchanged(patch):
    known = upstream.recorded()
    changed = [
        name
        for name in upstream.RELIED_ON[patch]
        if upstream.fingerprint(name) not in known[name].values()
    ]
    assert not changed, f"tests/broker/upstream.py says how to check patches.{patch} again."


def test_every_patch_names_the_code_that_it_relies_on():
    functions = inspect.getmembers(patches, inspect.isfunction)
    ours = {name for name, each in functions if each.__module__ == patches.__name__}
    assert {name for name in ours if not name.startswith("_")} == set(upstream.RELIED_ON)


@pytest.mark.parametrize("package", PACKAGES)
def test_the_next_series_of_a_patched_package_is_not_allowed(package):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lines = setup["options.extras_require"]["redis"] + setup["options"]["install_requires"]
    allowed = {each.name: each.specifier for each in map(Requirement, lines.split())}[package]
    newest = max(
        Version(release)
        for name, releases in upstream.recorded().items()
        if upstream.package_of(name) == package
        for release in releases
    )

    assert newest in allowed
    assert f"{newest.major}.{newest.minor + 1}" not in allowed


def test_no_other_module_imports_a_private_name_of_a_patched_package():
    found = set()
    for path in (ROOT / "celery_sagas").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in (prefix + alias.name for alias in node.names):
                    if upstream.package_of(name) in PACKAGES and "._" in name:
                        found.add(path.relative_to(ROOT))

    assert found == {Path("celery_sagas/broker/patches.py")}


def test_no_other_module_changes_their_classes_and_the_broker_reads_nothing_private():
    found = set()
    for path in (ROOT / "celery_sagas").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        theirs = {
            alias.asname or alias.name
            for node in nodes
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
            if upstream.package_of(getattr(node, "module", None) or alias.name) in PACKAGES
        }
        for node in (each for each in nodes if isinstance(each, ast.Attribute)):
            owner = ast.unparse(node.value)
            changed = isinstance(node.ctx, ast.Store) and owner.partition(".")[0] in theirs
            private = re.match("_[a-z]", node.attr) and owner not in ("self", "super()")
            if changed or (private and path.parent.name == "broker"):
                found.add(path.relative_to(ROOT))

    assert found == {Path("celery_sagas/broker/patches.py")}
