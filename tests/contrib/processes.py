"""Running a program that has process-wide settings, such as Django's."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*arguments, env=None, cwd=ROOT, code=0):
    """What the program printed, once it has ended with that exit code."""
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=170,
    )
    assert done.returncode == code, done.stdout
    return done.stdout
