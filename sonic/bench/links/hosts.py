"""Two nodes of two ranks on this computer, made of network namespaces and shaped links.

Every interface lives in a namespace made here, so the computer's own network is never touched.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from sonic.core.errors import SonicError
from sonic.core.formatting import counted
from sonic.topologies.local import usable_cores

NODES, RANKS_A_NODE = 2, 2
RANKS = NODES * RANKS_A_NODE

_BURST = "128kb"
"""tbf must be able to pass a whole 64 KiB segment, and no more is needed."""
_QUEUE = "4mb"

_MACHINE = """\
version: 1
name: {name}
assumptions:
  - The {ranks} PEs are processes that share {cores}, and their rates are those of all at once.
  - The links are veth pairs shaped by tc tbf. The same cores also run their TCP.
pe_types:
  process:
    kind: cpu
    memory: {{capacity: 2 GB, bandwidth: 5 GB/s}}
    dense: {{{dense}}}
    sm_count: 1
    launch_latency: 10 us
modules:
  node:
    of: process
    count: {ranks_a_node}
    link: {{kind: network, bandwidth: {inside} Mb/s, latency: 100 us}}
  cluster:
    of: node
    count: {nodes}
    link: {{kind: network, bandwidth: {between} Mb/s, latency: 100 us}}
"""


@dataclass(frozen=True)
class Rates:
    """In Mb/s, each way."""

    inside: int
    """From a rank to its node's switch."""
    between: int
    """From one node's switch to the other's."""

    def __str__(self) -> str:
        return f"{self.inside}-{self.between}"

    def machine_text(self, dtypes: Sequence[str] = ("fp32",)) -> str:
        """With nominal figures, which calibration replaces."""
        return _MACHINE.format(
            name=f"shaped-{self}",
            ranks=RANKS,
            dense=", ".join(f"{dtype}: 50 GFLOP/s" for dtype in dtypes),
            nodes=NODES,
            ranks_a_node=RANKS_A_NODE,
            cores=counted(usable_cores(), "core"),
            **vars(self),
        )


def check_privileges() -> None:
    if sys.platform != "linux" or os.geteuid() or not all(map(shutil.which, ("ip", "tc"))):
        raise SonicError(
            "shaping links needs Linux, root, and the ip and tc commands. "
            "Install iproute2, and run this as root."
        )


@contextmanager
def shaped_hosts(rates: Rates) -> Iterator[Callable[[int], list[str]]]:
    """Gives the command that puts a process on a rank's host."""
    switches, *hosts = (f"sonic-{os.getpid()}-{name}" for name in ("switches", *range(RANKS)))
    with ExitStack() as stack:
        for space in (switches, *hosts):
            _run(f"ip netns add {space}")
            stack.callback(_run, f"ip netns delete {space}")
        for node in range(NODES):
            _run(f"ip -n {switches} link add node{node} up type bridge")
        _wire((switches, "uplink0"), (switches, "uplink1"), rates.between)
        for node in range(NODES):
            _run(f"ip -n {switches} link set uplink{node} master node{node}")
        for rank, host in enumerate(hosts):
            _wire((host, "eth0"), (switches, f"port{rank}"), rates.inside)
            _run(f"ip -n {switches} link set port{rank} master node{rank // RANKS_A_NODE}")
            _run(f"ip -n {host} address add 192.0.2.{rank + 1}/24 dev eth0")
            _run(f"ip -n {host} link set lo up")
        yield lambda rank: f"ip netns exec {hosts[rank]} env GLOO_SOCKET_IFNAME=eth0".split()


def _wire(near: tuple[str, str], far: tuple[str, str], megabits: int) -> None:
    """Each end is a namespace and the name of an interface."""
    _run(f"ip -n {near[0]} link add {near[1]} type veth peer name {far[1]} netns {far[0]}")
    shaping = f"tbf rate {megabits}mbit burst {_BURST} limit {_QUEUE}"
    for space, interface in near, far:
        _run(f"tc -n {space} qdisc add dev {interface} root {shaping}")
        _run(f"ip -n {space} link set {interface} up")


def _run(command: str) -> None:
    done = subprocess.run(command.split(), capture_output=True, text=True, check=False)
    if done.returncode:
        raise SonicError(
            f'"{command}" failed: {done.stderr.strip().rstrip(".")}. Run this where the kernel has '
            "veth, bridge and tbf, and root may make network namespaces."
        )
