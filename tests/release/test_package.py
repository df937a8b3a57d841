import configparser
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = ("celery_sagas", "alembic")


def files_in(root, folder):
    found = (path for path in (root / folder).rglob("*") if path.is_file())
    return {path.relative_to(root).as_posix() for path in found}


def test_the_sdist_and_the_wheel_made_from_it_carry_every_source_file(tmp_path):
    source = tmp_path / "source"
    for folder in SOURCES:
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    package, migrations = (files_in(source, folder) for folder in SOURCES)
    assert "celery_sagas/py.typed" in package and any(name.endswith(".html") for name in package)

    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, source], check=True)

    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        assert (package | migrations) - {
            name.partition("/")[2] for name in sdist.getnames()
        } == set()
    installed = {name.replace("alembic", "celery_sagas/_migrations", 1) for name in migrations}
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert (package | installed) - set(wheel.namelist()) == set()


def test_the_changelog_begins_with_this_version():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg", encoding="utf-8")
    releases = re.findall(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"))
    assert releases[0] == setup["metadata"]["version"]
