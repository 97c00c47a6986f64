"""The package as it is installed outside the checkout."""

import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.cli.support import ROOT, TINY, column, environment, execute

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

PIP = [sys.executable, "-m", "pip", "--quiet"]
SHIPPED = {"shardtrain": ".", "configs": "configs", "recipes": "recipes"}


@pytest.fixture
def source(tmp_path):
    """A copy, so that building leaves nothing in the checkout."""
    copy = tmp_path / "source"
    for folder in SHIPPED:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in (
        ROOT / "pyproject.toml",
        ROOT / "setup.py",
        *ROOT.glob("README.md"),
        *ROOT.glob("LICENSE"),
    ):
        shutil.copy(file, copy)
    return copy


def from_wheel(source):
    execute([*PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", "dist", "."], source)
    return next((source / "dist").glob("*.whl"))


def from_git(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "All"]):
        execute(["git", *command], source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement", [from_wheel, from_git])
def test_the_installed_command_trains_from_any_folder(tmp_path, source, requirement):
    files = [
        Path(place, file.relative_to(source / folder))
        for folder, place in SHIPPED.items()
        for file in (source / folder).rglob("*.*")
    ]
    venv, work = tmp_path / "venv", tmp_path / "work"
    work.mkdir()
    env = environment(work, PYTHONPATH="")
    execute([sys.executable, "-m", "venv", "--without-pip", venv], work)
    # The dependencies are borrowed. A path in a .pth file brings no editable install with it.
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = ["install", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    execute([venv / "bin/python", *PIP[1:], *install, requirement(source)], work, env=env)
    shutil.rmtree(source)

    assert [file for file in files if not (packages / "shardtrain" / file).exists()] == []
    job = ["strategy=sharded", *TINY, "trainer.max_steps=2", "run_dir=run"]
    execute([venv / "bin/shardtrain", *job], work, env=env)
    assert len(column(work / "run", "train/loss")) == 2
    export = [venv / "bin/shardtrain-export", "run/checkpoints/last.ckpt", "model.ckpt"]
    execute(export, work, env=env)
    assert (work / "model.ckpt").is_file()
