"""Test hosts: namespaces with a network, a host name and processes of their own."""

import contextlib
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

_NAMESPACES = ["--net", "--uts", "--mount", "--pid"]


def needs(*programs):
    """A mark: slow where the test can run, and else a skip that says why. CI must run it."""
    lacking = [
        program for program in ("unshare", "nsenter", "ip", *programs) if not shutil.which(program)
    ]
    if os.geteuid() != 0:
        lacking.append("root")
    if not lacking and subprocess.run(["unshare", *_NAMESPACES, "--fork", "true"]).returncode:
        lacking.append("the right to make namespaces")
    if lacking and not os.environ.get("CI"):
        return pytest.mark.skipif(True, reason=f"needs {', '.join(lacking)}")
    return pytest.mark.slow


def eventually(condition, describe=lambda: "", seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain\n{describe()}"
        time.sleep(0.2)
    return result


class Host:
    def __init__(self, pid):
        self.pid = pid

    def command(self, *args, folder="/"):
        enter = ["nsenter", f"--target={self.pid}", *_NAMESPACES, "env", f"--chdir={folder}"]
        return [*enter, *map(str, args)]

    def run(self, *args):
        subprocess.run(self.command(*args), check=True, timeout=60)


@contextlib.contextmanager
def host(name, hosts_file):
    """Every process that ran on it ends with it, as it does when the test's own process dies."""
    holder = subprocess.Popen(
        # The shell waits for its input to close, and reaps orphans meanwhile.
        ["unshare", *_NAMESPACES, "--fork", "--mount-proc", "bash", "-c", "echo; cat; exit"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    try:
        assert holder.stdout.readline()
        first = Host(int(Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text()))
        first.run("hostname", name)
        first.run("mount", "--bind", hosts_file, "/etc/hosts")
        first.run("ip", "link", "set", "lo", "up")
        yield first
    finally:
        holder.communicate(timeout=60)
