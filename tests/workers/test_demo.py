import os
import re
import shutil
import signal
import subprocess
import sys
import venv

import psutil
import pytest

from tests.support.site import ROOT

STORY = [
    "Task reserve(C-1) runs",
    "Task charge(C-1) runs",
    "kill -9",
    "Task charge(C-1) runs",
    "SagaTimeoutRequested: version 1",
    "SagaTimeoutRescheduled: version 2",
    "SagaTimeoutChangeRejected: VersionMismatch",
    "Task ship(C-1) runs",
    "Task refund(C-2) runs",
    "Task release(C-2) runs",
    "nobody approved",
    "Invoice A-1 is paid",
    "Invoice A-2 is overdue",
    "Order O-2 costs $150.00",
    "Order O-3 costs $90.00",
    "3 timeouts wait",
    "Nobody collected P-1",
]


def install_wheel(folder):
    """A new environment with the wheel and no extras; returns its Python."""
    source = folder / "source"  # Building writes beside the source, so it gets a copy.
    for name in ("celery_sagas", "alembic"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, source], check=True)
    shutil.rmtree(source)
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv/bin/python"
    [wheel] = folder.glob("*.whl")
    subprocess.run([*pip, "--python", python, "install", "--no-compile", wheel], check=True)
    return python


@pytest.fixture
def home(tmp_path):
    """The demo's working and temporary folder."""
    (folder := tmp_path / "Zoë's 100% files").mkdir()
    return folder


def start_demo(python, home):
    env = {**os.environ, "TMPDIR": str(home), "PYTHONPATH": ""}
    env["CELERY_BROKER_URL"] = "no-such-transport://"  # The user's own must be left alone.
    command = [python, "-m", "celery_sagas.demo"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=home, env=env, text=True, **pipes)


def processes_in(home):
    return [p for p in psutil.process_iter(["cwd"]) if (p.info["cwd"] or "").startswith(str(home))]


@pytest.mark.timeout(400)
def test_the_demo_tells_its_story_from_a_wheel_and_leaves_nothing(tmp_path, home):
    with start_demo(install_wheel(tmp_path), home) as demo:
        output, errors = demo.communicate()

    assert (demo.returncode, errors) == (0, ""), output
    assert re.search(".*".join(map(re.escape, STORY)), output, re.DOTALL), output
    lost, again = re.findall(r"Task charge\(C-1\).*", output)
    assert lost == again
    assert list(home.iterdir()) == []
    assert processes_in(home) == []


def test_an_interrupted_demo_leaves_nothing(home):
    with start_demo(sys.executable, home) as demo:
        assert any("Task reserve" in line for line in demo.stdout)
        assert len(processes_in(home)) == 2
        demo.send_signal(signal.SIGTERM)
        _, errors = demo.communicate()

    assert (demo.returncode, errors) == (130, "")
    assert list(home.iterdir()) == []
    assert processes_in(home) == []
