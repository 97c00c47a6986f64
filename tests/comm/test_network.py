"""Which interface is chosen, on a host with several."""

import json
import sys

import pytest

from tests.cli.support import environment, execute
from tests.launch.hosts import host, needs

PROGRAM = """
import json, os, resource, sys
from shardtrain import ShardingError
from shardtrain.comm import network

def chosen(main_address, variables):
    for name in (network.GLOO_VARIABLE, network.NCCL_VARIABLE):
        os.environ.pop(name, None)
    os.environ.update(variables)
    try:
        network.choose_interface(main_address)
    except ShardingError as error:
        return str(error)
    return f"{os.environ[network.GLOO_VARIABLE]} {network.own_address()}"

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 4000))
network.allow_connections(16384)
assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 4000
print(json.dumps([chosen(*case) for case in json.loads(sys.argv[1])]))
"""
ETHERNET, FAST = "eth0 192.0.2.1", "ib0 198.51.100.1"
CASES = [
    (None, {"NCCL_SOCKET_IFNAME": "left-over"}, "lo 127.0.0.1"),
    ("127.0.0.1", {}, "lo 127.0.0.1"),
    ("198.51.100.7", {}, FAST),
    ("192.0.2.7", {}, ETHERNET),
    ("node0", {}, ETHERNET),
    ("192.0.2.7", {"NCCL_SOCKET_IFNAME": "ib"}, FAST),
    ("192.0.2.7", {"NCCL_SOCKET_IFNAME": "=ib0,ib1"}, FAST),
    ("192.0.2.7", {"NCCL_SOCKET_IFNAME": "^docker,eth"}, FAST),
    ("192.0.2.7", {"NCCL_SOCKET_IFNAME": "ib", "GLOO_SOCKET_IFNAME": "eth0"}, ETHERNET),
    ("192.0.2.7", {"NCCL_SOCKET_IFNAME": "=ib"}, "NCCL_SOCKET_IFNAME: '=ib' matches no"),
    (None, {"GLOO_SOCKET_IFNAME": "eth9"}, "GLOO_SOCKET_IFNAME: this node has no interface"),
    ("203.0.113.7", {}, "MASTER_ADDR: this node has no route"),
]


@needs()
def test_the_interface_follows_nccl_or_the_launcher_or_the_error_names_the_variable(tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n127.0.1.1 node0\n")
    with host("node0", tmp_path / "hosts") as node:
        node.run("ip", "link", "add", "eth0", "type", "veth", "peer", "name", "ib0")
        for name, address in map(str.split, (ETHERNET, FAST)):
            node.run("ip", "address", "add", f"{address}/24", "dev", name)
            node.run("ip", "link", "set", name, "up")
        cases = json.dumps([case[:2] for case in CASES])
        command = node.command(sys.executable, "-c", PROGRAM, cases, folder=tmp_path)
        found = json.loads(execute(command, tmp_path, env=environment(tmp_path)).stdout)
    for (*case, expected), chosen in zip(CASES, found, strict=True):
        if not chosen.startswith(expected):
            pytest.fail(f"{case}: {chosen}")
