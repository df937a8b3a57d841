"""Programs and Python packages that only some stacks need. They are kept in .stacks/."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
HOME = ROOT / ".stacks"


class NotInstalled(Exception):
    pass


def conda_programs(*specs):
    """The folder that holds the programs of these conda-forge packages."""
    command = ["micromamba", "create", "-qy", "--override-channels", "-c", "conda-forge", "-p"]
    return _installed("conda", specs, command) / "bin"


def python_packages(specs):
    """Entries for PYTHONPATH, so that these versions hide those of the environment."""
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--target"]
    return [str(_installed(sys.implementation.cache_tag, specs, command))] if specs else []


def _installed(kind, specs, command):
    folder = HOME / re.sub(r"[^\w.]+", "-", " ".join([kind, *specs]))
    if not (done := folder / ".installed").exists():
        if shutil.which(command[0]) is None:
            raise NotInstalled(f"{command[0]} is needed to install {' '.join(specs)}.")
        shutil.rmtree(folder, ignore_errors=True)
        if subprocess.run([*command, folder, *specs]).returncode:
            raise NotInstalled(f"{' '.join(specs)} could not be installed: see above.")
        done.touch()
    return folder
