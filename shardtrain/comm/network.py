"""Which network interface the ranks' hosts talk over, and room for their connections."""

import os
import resource
import socket
from contextlib import suppress
from ipaddress import ip_address

import psutil  # type: ignore[import-untyped]

from shardtrain.errors import ConfigError

GLOO_VARIABLE, NCCL_VARIABLE = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
_DESCRIPTORS_PER_RANK = 8  # on CPU ranks, one for each Gloo group; on rank 0, the store's too


def choose_interface(main_address: str | None) -> None:
    """Set Gloo's variable, or Gloo would go by the host's name, which is often a loopback address.

    `main_address` is where the ranks meet, or None if they are all on this node.
    """
    if not os.environ.get(GLOO_VARIABLE):
        if main_address is None:
            name = _interface_with("127.0.0.1")
        elif wanted := os.environ.get(NCCL_VARIABLE):
            name = _as_nccl_reads(wanted)
        else:
            name = _interface_towards(main_address)
        os.environ[GLOO_VARIABLE] = name
    own_address()


def own_address() -> str:
    name = os.environ.get(GLOO_VARIABLE, "").partition(",")[0]
    if name and name not in _interfaces():
        raise ConfigError(f"{GLOO_VARIABLE}: this node has no interface {name!r}. {advice()}")
    return _interfaces()[name][0] if name else "127.0.0.1"


def advice() -> str:
    found = ", ".join(f"{name} ({addresses[0]})" for name, addresses in _interfaces().items())
    return f"Set {GLOO_VARIABLE} to an interface that all nodes can reach. This one has {found}."


def allow_connections(ranks: int) -> None:
    """Whoever hosts torch's store has a connection to every rank, and 1,024 is the usual limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1024 + _DESCRIPTORS_PER_RANK * ranks
    if soft != resource.RLIM_INFINITY and soft < wanted:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError):  # macOS has a further limit of its own
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


def _interfaces() -> dict[str, list[str]]:
    """Those that are up, with their IPv4 addresses first."""
    down = {name for name, state in psutil.net_if_stats().items() if not state.isup}
    found = {
        name: [
            entry.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for entry in entries
            if entry.family == family
        ]
        for name, entries in psutil.net_if_addrs().items()
    }
    return {name: addresses for name, addresses in found.items() if addresses and name not in down}


def _interface_with(address: str) -> str:
    for name, addresses in _interfaces().items():
        if address in addresses:
            return name
    raise ConfigError(f"No network interface has this node's address, {address}. {advice()}")


def _as_nccl_reads(wanted: str) -> str:
    """A list of prefixes. After `=` they are whole names, and after `^` those to avoid."""
    avoid, listed = wanted.startswith("^"), wanted.removeprefix("^")
    exact, names = listed.startswith("="), listed.removeprefix("=").split(",")
    interfaces = _interfaces()
    for name in sorted(interfaces, key=lambda name: _is_loopback(interfaces[name][0])):
        if (name in names if exact else name.startswith(tuple(filter(None, names)))) != avoid:
            return name
    raise ConfigError(f"{NCCL_VARIABLE}: {wanted!r} matches no interface of this node. {advice()}")


def _interface_towards(main_address: str) -> str:
    try:
        family, kind, _, _, target = socket.getaddrinfo(main_address, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # sends nothing: it only looks up the route
            address = probe.getsockname()[0]
    except OSError as error:
        raise ConfigError(
            f"MASTER_ADDR: this node has no route to {main_address!r}: {error}. {advice()}"
        ) from None
    if _is_loopback(address) and main_address not in ("localhost", target[0]):
        # The main node's name means itself here, and its address on the network elsewhere.
        for name, addresses in sorted(_interfaces().items()):
            if not _is_loopback(addresses[0]) and not name.startswith("docker"):
                return name
    return _interface_with(address)


def _is_loopback(address: str) -> bool:
    return ip_address(address).is_loopback
