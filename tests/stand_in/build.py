"""Compiles the device when it is first needed. This must not import torch."""

import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
NAME = "stand-in"  # of its cards
LIBRARY, MAILBOXES, CARDS = "STAND_IN_LIBRARY", "STAND_IN_MAILBOXES", "STAND_IN_CARDS"


def variables(folder, cards=4):
    """With these, every new Python process has the device. Its messages go through `folder`."""
    return {
        LIBRARY: str(_library()),
        MAILBOXES: str(folder),
        CARDS: str(cards),
        "PYTHONPATH": os.pathsep.join([str(HERE / "site"), str(ROOT)]),
    }


def _library():
    torch = Path(importlib.util.find_spec("torch").origin).parent
    if list(torch.glob("lib/*torch_cuda*")):
        raise RuntimeError(
            "The stand-in device needs torch's CPU build, and this one has CUDA. Install that"
            " build, or test on real cards with --ranks=gpu."
        )
    sources = b"".join(file.read_bytes() for file in sorted(HERE.glob("native/*")))
    digest = hashlib.sha256(sources + bytes(torch)).hexdigest()[:12]
    library = ROOT / "build" / f"stand-in-{importlib.metadata.version('torch')}-{digest}.so"
    library.parent.mkdir(exist_ok=True)
    with FileLock(f"{library}.lock"):
        if not library.exists():
            compiler = [os.environ.get("CXX", "g++"), "-std=c++20", "-O1", "-shared", "-fPIC"]
            paths = ["-isystem", torch / "include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib"]
            draft = library.with_suffix(".partial")
            files = [HERE / "native" / "exports.cpp", "-lc10", "-ltorch_cpu", "-o", draft]
            subprocess.run([*compiler, *paths, *files], check=True)
            draft.rename(library)
    return library
