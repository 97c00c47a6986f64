import os
import sys
from types import SimpleNamespace

import pytest

from shardtrain.cli.main import run
from tests.cli.support import environment


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """The command in this process, for jobs that end before a second rank starts."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv[:1])
    monkeypatch.setattr(sys, "path", sys.path[:])
    before, clean = os.environ.copy(), environment(tmp_path)
    os.environ.clear()
    os.environ.update(clean)

    def command(*args, status=0):
        actual = run(list(map(str, args)))
        out, err = capsys.readouterr()
        assert actual == status, f"{out}\n{err}"
        return SimpleNamespace(stdout=out, stderr=err)

    yield command
    os.environ.clear()
    os.environ.update(before)
