"""The released package, taken from git, to run beside the code in this tree."""

import compileall
import subprocess
from pathlib import Path

COMMIT = "4a6f3418a8008c5b383eb7da88a1ef1373eb396a"
ROOT = Path(__file__).parents[2]


class MissingHistory(Exception):
    pass


def unpack(folder: Path, *shared: str, commit: str = COMMIT) -> Path:
    """Make `folder` a tree in which `celery_sagas` is the release, and `shared` folders are ours.

    A process gets the release if the tree is both its working directory and its PYTHONPATH.
    """
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=_archive(commit), check=True)
    compileall.compile_dir(folder / "celery_sagas", quiet=1)
    for name in shared:
        (folder / name).symlink_to(ROOT / name)
    return folder


def _archive(commit: str) -> bytes:
    command = ["git", "-C", ROOT, "archive", commit, "celery_sagas", "alembic"]
    try:
        return subprocess.run(command, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", b"git is not installed").decode().strip()
        raise MissingHistory(
            f"The released code is read from commit {commit}, which git cannot supply ({cause}). "
            "Work in a full clone, or run `git fetch --unshallow` in a shallow one."
        ) from None
