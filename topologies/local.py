"""Describes this computer from CUDA and the operating system, and lists what it assumes."""

import os
import re
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

from sonic.core.dtypes import DType
from sonic.core.formatting import counted, format_flops, format_rate
from sonic.topologies import catalog
from sonic.topologies.cuda_devices import CudaDevice, DriverError, cuda_devices
from sonic.topologies.definition import Definition, define
from sonic.topologies.importers import gpu_models
from sonic.topologies.importers.draft import Draft, describe_node, rate_text
from sonic.topologies.importers.gpu_models import GpuModel
from sonic.topologies.importers.host import Host, PcieLevel, on_switch, pcie_tree
from sonic.topologies.language.document import parse_document

_DESCRIPTION = "this computer"
_LOOPBACK_RATE = "2 GB/s"
"""Processes that share a CPU are assumed to exchange data at this rate."""
_CORE_FLOPS = 50e9
"""One CPU core is assumed to reach this many FLOP/s in fp32."""
_CORE_BYTES_PER_S = 10e9
"""One CPU core is assumed to read memory at this many bytes/s."""
_MOST_CPU_BYTES_PER_S = 200e9
"""All the cores of a CPU together are assumed to read at most this many bytes/s."""
_NVML_LEVELS: dict[int | None, PcieLevel] = {
    20: PcieLevel.BRIDGE,
    30: PcieLevel.ROOT,
    40: PcieLevel.SOCKET,
    50: PcieLevel.HOST,
}
"""These values of nvmlGpuTopologyLevel_t say that two GPUs meet above a single PCIe switch."""
_SLICE = re.compile(r" (MIG |MLOPart).*")
"""CUDA appends this to the name of a GPU of which a device is only a part."""


def define_local(*, processes: int | None = None) -> Definition:
    """Builds a machine of CUDA's devices, or else of the CPU divided among the local ranks.

    `processes` counts ranks that are yet to start. They get the CPU unless there is a GPU for each.
    """
    assumptions: list[str] = []
    try:
        gpus = cuda_devices()
    except DriverError as error:
        gpus = ()
        assumptions.append(f"NVIDIA's driver failed ({error}), so no GPU is assumed.")
    if processes and 0 < len(gpus) < processes:
        found = counted(len(gpus), "GPU")
        assumptions.append(f"{processes} processes cannot share {found}, so they get the CPU.")
        gpus = ()
    if gpus:
        draft = describe_node(_host(gpus, assumptions), _DESCRIPTION)
    else:
        draft = _cpu_draft(processes or local_ranks(), assumptions)
    draft.assumptions[:0] = assumptions
    return define(parse_document(draft.text("local"), "local"))


def local_ranks() -> int:
    """Returns how many ranks torchrun started on this computer, or 1 outside torchrun."""
    stated = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, int(stated)) if stated.isdecimal() else 1


def usable_cores() -> int:
    """Returns how many CPU cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def host_memory_bytes() -> int | None:
    """Returns the installed memory or the container's limit, if the system tells either."""
    if not hasattr(os, "sysconf"):
        return None
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        return min(installed, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # Not in a container, or in one whose limit is "max".
        return installed


def _model(gpu: CudaDevice, assumptions: list[str]) -> GpuModel:
    """Returns the catalog's PE for a GPU, or else the nearest one with the driver's figures."""
    if gpu.integrated:
        assumptions.append(f"{gpu.name} shares its memory with the CPU, and is given all of it.")
    is_slice = _SLICE.search(gpu.name)
    known = gpu_models.named(gpu.name)
    if known and not is_slice:
        return GpuModel(known, memory_bytes=gpu.memory_bytes)
    like = gpu_models.resembling(_SLICE.sub("", gpu.name))
    if not like or catalog.architecture(like) != gpu.architecture:
        like = gpu_models.nearest(gpu.architecture)
    cause = "is part of a GPU" if is_slice else "is not in the catalog"
    borrowed = "" if gpu.bytes_per_s else ", and that PE's memory bandwidth"
    assumptions.append(
        f"{gpu.name} {cause}, so it is given the rates of {counted(gpu.sm_count, 'SM')} "
        f"of {like}{borrowed}."
    )
    return GpuModel(
        like,
        name=re.sub(r"\W+", "-", gpu.name.removeprefix("NVIDIA ").lower()).strip("-") or "gpu",
        architecture=gpu.architecture,
        memory_bytes=gpu.memory_bytes,
        bytes_per_s=gpu.bytes_per_s,
        sm_count=gpu.sm_count,
    )


def _host(gpus: Sequence[CudaDevice], assumptions: list[str]) -> Host:
    """Returns the host of these GPUs, linked as NVML shows if it shows anything."""
    models = tuple(_model(gpu, assumptions) for gpu in gpus)
    pairs = list(combinations(range(len(gpus)), 2))
    links = [gpu.links for gpu in gpus if gpu.links]
    levels = {(a, b): links[a].pcie_levels[b] if links else None for a, b in pairs}
    if None in levels.values():
        assumptions.append("NVML shows no topology, so the GPUs are put on one PCIe switch.")
    tree = pcie_tree(len(gpus), lambda a, b: _NVML_LEVELS.get(levels[a, b], PcieLevel.SWITCH))
    # MIG slices cannot use the NVLinks of their GPUs.
    if not links or any(" MIG " in gpu.name for gpu in gpus):
        return Host(models, tree)
    direct = {(a, b): links[a].to_gpus[b] for a, b in pairs if links[a].to_gpus[b]}
    switched = on_switch([each.to_switch for each in links], assumptions)
    return Host(models, tree, direct, switched)


def _cpu_draft(processes: int, assumptions: list[str]) -> Draft:
    """Drafts a machine in which each of `processes` gets an equal share of the CPU."""
    cores = usable_cores()
    bytes_per_s = min(cores * _CORE_BYTES_PER_S, _MOST_CPU_BYTES_PER_S)
    flops = cores * _CORE_FLOPS
    assumptions.append(
        f"The CPU's nominal rates are guessed from its {counted(cores, 'core')}: "
        f"{format_rate(bytes_per_s)} and {format_flops(flops)} in fp32."
    )
    memory_bytes = host_memory_bytes()
    if memory_bytes is None:
        memory_bytes = 16 * 10**9
        assumptions.append("Memory is assumed to be 16 GB.")
    node: dict[str, object] = {"of": "cpu", "count": processes}
    if processes > 1:
        assumptions.append(
            f"{processes} processes share it equally, and talk at a nominal {_LOOPBACK_RATE}."
        )
        node["link"] = {"kind": "network", "bandwidth": _LOOPBACK_RATE, "latency": "100 us"}
    memory = {
        "capacity": f"{memory_bytes // processes} B",
        "bandwidth": rate_text(bytes_per_s / processes),
    }
    pe = {
        "kind": "cpu",
        "memory": memory,
        "dense": {t.value: f"{flops * 4 / t.accumulator.nbytes / processes} FLOP/s" for t in DType},
        "sm_count": max(1, cores // processes),
        "launch_latency": "10 us",
    }
    return Draft(_DESCRIPTION, pe_types={"cpu": pe}, modules={"node": node})
