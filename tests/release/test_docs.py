"""The manual's `python` blocks run, a page at a time, and pass `mypy --strict`."""

import builtins
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from celery_sagas import Context, Flow, Sagas
from celery_sagas.api.settings import Settings
from celery_sagas.testing import Harness
from docs import make_reference

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = {
    page.stem.replace("-", "_").lower(): "\n\n".join(blocks)
    for page in MANUAL
    if (blocks := BLOCK.findall(page.read_text(encoding="utf-8")))
}
# The types in the reference that belong to Python, SQLAlchemy or Flask.
OTHERS_TYPES = {
    *("AbstractContextManager", "Any", "AsyncIterator", "Callable", "Iterator", "Literal"),
    *("Mapping", "NoReturn", "Random", "UUID", "Engine", "Session", "Flask"),
}
TYPED = Path(__file__).with_name("typed_usage.py").read_text(encoding="utf-8")
WRONG = """
from celery_sagas import Context, Message

def handle(message: Message, ctx: Context) -> None:
    ctx.request_timeout(message, at="tomorrow")
"""


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_code_runs(page, tmp_path):
    (tmp_path / f"page_{page}.py").write_text(PAGES[page], encoding="utf-8")
    # Through pytest, so that the tests which a page shows are run too.
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:celery", f"page_{page}.py"]
    if "def test_" not in PAGES[page]:
        command = [sys.executable, f"page_{page}.py"]
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_pages_pass_mypy_strict_and_a_wrong_argument_does_not(tmp_path):
    for page, code in {**PAGES, "wrong": WRONG, "typed": TYPED}.items():
        excused = re.sub(r"(?m)^@app\.task.*", r"\g<0>  # type: ignore[untyped-decorator]", code)
        (tmp_path / f"page_{page}.py").write_text(excused, encoding="utf-8")
    # Celery has no annotations, so any strict project excuses its decorator, imports and calls.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nstrict = True\nfollow_imports = silent\nuntyped_calls_exclude = celery, kombu\n"
        "[mypy-celery.*,kombu.*,django.*]\nignore_missing_imports = True\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--cache-dir", ROOT / ".mypy_cache" / "docs", "."],
        cwd=tmp_path,
        env={**os.environ, "MYPYPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    errors = [line for line in done.stdout.splitlines() if ": error:" in line]
    assert len(errors) == 1, done.stdout + done.stderr
    assert errors[0].startswith('page_wrong.py:5: error: Argument "at"')


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.stem)
def test_a_pages_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)# ]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_is_up_to_date():
    assert make_reference.PAGE.read_text("utf-8") == make_reference.page(), "Run `make reference`."


def undefined_types(page):
    """Return the capitalised names in signatures, fields and aliases that have no heading."""
    lines = re.findall(r"(?m)^(?:\*\*)?`((?:async )?\w+\(.*)`(?:\*\*)?$", page)
    lines += re.findall(r"(?m)^- `\w+: (.*?)`", page)
    lines += re.findall(r"(?ms)^```text\n(.*?)^```", page)
    code = re.sub(r"'.*?'|\".*?\"|#.*", "", "\n".join(lines))
    used = set(re.findall(r"\b_*[A-Z]\w+|\b_[A-Z]\b", code))
    return used - set(re.findall(r"(?m)^###? (\w+)$", page)) - OTHERS_TYPES - set(dir(builtins))


def test_the_reference_defines_every_type_that_it_uses():
    assert undefined_types(make_reference.page()) == set(), "Add them to make_reference.SECTIONS."


@pytest.mark.parametrize("name", ["InstanceStatus", "Wait", "Delay", "LimitStatus"])
def test_a_type_that_loses_its_entry_in_the_reference_is_noticed(name):
    page = re.sub(rf"(?ms)^### {name}\n.*?(?=^##)", "", make_reference.PAGE.read_text("utf-8"))
    assert undefined_types(page) == {name}


def test_the_reference_says_what_each_name_and_method_does():
    # After a heading or a signature comes another signature, or else a sentence.
    bare = r"(?m)^(### .*|\*\*`.*|`\w+\(.*\).*`)\n(?!\n(?:[A-Z]|`\w+\(.*`$))"
    assert re.findall(bare, make_reference.page()) == []


def test_the_reference_explains_each_setting():
    explained = re.findall(r"(?m)^\| `sagas_(\w+)` \|.*\| \S.* \|$", make_reference.page())
    assert explained == list(Settings.model_fields)


@pytest.mark.parametrize("cls", [Context, Flow, Harness, Sagas], ids=lambda cls: cls.__name__)
def test_the_reference_has_the_methods_of_exported_classes(cls):
    section = make_reference.page().split(f"### {cls.__name__}\n")[1].split("\n### ")[0]
    methods = {name for name, each in vars(cls).items() if inspect.isfunction(each)}
    shown = set(re.findall(r"(?m)^\*\*`(\w+)\(", section))
    assert shown == {name for name in methods if not name.startswith("_")}
