"""Finds which catalog PE a GPU is from what a dump says, and which links such a GPU has."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from sonic.core.device import compute_capability
from sonic.topologies import catalog

UNKNOWN = "a100-pcie"
"""This PE stands in for a GPU of which nothing is known."""

_BY_NAME = {
    r"V100-SXM[23]-32GB.*": "v100-sxm",
    r"T4": "t4",
    r"A100-SXM4-80GB": "a100-sxm",
    r"A100-SXM4-40GB": "a100-sxm-40gb",
    r"A100 80GB PCIe": "a100-pcie",
    r"A10": "a10",
    r"RTX 3090": "rtx-3090",
    r"RTX 4090": "rtx-4090",
    r"L4": "l4",
    r"L20": "l20",
    r"L40S": "l40s",
    r"RTX 6000 Ada Generation": "rtx-6000-ada",
    r"H20": "h20",
    r"H100 (80GB HBM3|SXM.*)": "h100-sxm",
    r"H100 PCIe": "h100-pcie",
    r"H100 NVL": "h100-nvl",
    r"H200": "h200-sxm",
    r"H200 NVL": "h200-nvl",
    r"H800": "h800",
    r"GH200 (96|120|480)GB": "gh200",
    r"B200": "b200",
    r"GB200": "gb200",
    r"B300( SXM6.*)?": "b300",
    r"GB300": "gb300",
    r"GB10": "gb10",
    r"RTX 5090": "rtx-5090",
    r"RTX PRO 6000 Blackwell (Server|Workstation) Edition": "rtx-pro-6000",
    r"MI250X( ?/ ?MI250)?": "mi250x",
    r"MI300X( OAM| VF| HF)?": "mi300x",
    r"MI325X( OAM| VF)?": "mi325x",
    r"MI355X( OAM| VF)?": "mi355x",
}
"""These patterns match the whole names that drivers give, without the maker and the brand."""
_BY_FAMILY = {
    r"V100|P100|P40|GTX|TITAN [VX]": "v100-sxm",
    r"RTX 20[678]0|Quadro RTX|TITAN RTX|T\d{3}": "t4",
    # These only drive a display, so they get the weakest PE.
    r"DGX Display|GT \d|NVS \d|Quadro [KMP]\d{3}\b": "t4",
    r"A[18]00.*40GB": "a100-sxm-40gb",
    r"A[18]00(.*PCI| 80G$)|A30": "a100-pcie",
    r"A[18]00": "a100-sxm",
    r"RTX 30[5-9]0": "rtx-3090",
    # A GeForce sums in fp32 at half the rate of these.
    r"A10|A16|A2|A40|RTX A\d": "a10",
    r"RTX 40[5-9]0": "rtx-4090",
    r"L40": "l40s",
    r"H[18]00 PCI": "h100-pcie",
    r"H[18]00 NVL": "h100-nvl",
    r"H100": "h100-sxm",
    r"H200": "h200-sxm",
    r"H20": "h20",
    r"GH200": "gh200",
    r"RTX 50[5-9]0": "rtx-5090",
    r"RTX PRO|RTX 6000D": "rtx-pro-6000",
    r"RTX \d{4}": "rtx-6000-ada",
    r"MI[12]\d\d|RX |(AI )?PRO [RVW]|VII": "mi250x",
    r"MI30\d": "mi300x",
    r"MI35\d": "mi355x",
}
"""These patterns match the starts of other names. The first that matches gives the nearest PE."""
_BRANDS = re.compile(r"^((NVIDIA|Tesla|GeForce|AMD|Radeon|Instinct) )+", re.IGNORECASE)
_BY_PCI_ID = {
    0x1DB5: "v100-sxm",
    0x1EB8: "t4",
    0x20B0: "a100-sxm-40gb",
    0x20B2: "a100-sxm",
    0x20B5: "a100-pcie",
    0x2204: "rtx-3090",
    0x2236: "a10",
    0x2321: "h100-nvl",
    0x2324: "h800",
    0x2329: "h20",
    0x2330: "h100-sxm",
    0x2331: "h100-pcie",
    0x2335: "h200-sxm",
    0x233B: "h200-nvl",
    0x2342: "gh200",
    0x2684: "rtx-4090",
    0x26B1: "rtx-6000-ada",
    0x26B9: "l40s",
    0x26BA: "l20",
    0x27B8: "l4",
    0x2901: "b200",
    0x2909: "b200",
    0x2941: "gb200",
    0x2B85: "rtx-5090",
    0x2BB1: "rtx-pro-6000",
    0x2BB5: "rtx-pro-6000",
    0x2E12: "gb10",
    0x3182: "b300",
    0x31C2: "gb300",
    0x31C3: "gb300",
    0x7408: "mi250x",
    0x74A1: "mi300x",
    0x74A5: "mi325x",
    0x74B5: "mi300x",
    0x74B9: "mi325x",
    0x75A3: "mi355x",
    0x75B3: "mi355x",
}
"""These ids are from the README of NVIDIA's open-gpu-kernel-modules and libdrm's amdgpu.ids."""
_BESIDE_GRACE = {"sm_90": "gh200", "sm_100": "gb200", "sm_103": "gb300"}
"""A GPU of these architectures is another product when it is joined to a Grace CPU."""


class GpuGeneration(NamedTuple):
    """The links that the GPUs of one architecture usually have."""

    pe: str
    """The catalog PE that stands in for any GPU of the architecture."""
    pcie_bytes_per_s: float
    fabric_bytes_per_s: float
    """The bandwidth of one NVLink or xGMI link in one direction."""
    fabric_links: int
    fabric_latency_us: float = 2.0
    """The latency of the catalog's machines of this generation."""


_GENERATIONS = {
    "sm_70": GpuGeneration("v100-sxm", 15.75e9, 25e9, 6),
    "sm_75": GpuGeneration("t4", 15.75e9, 25e9, 2),
    "sm_80": GpuGeneration("a100-sxm", 31.5e9, 25e9, 12, 3.2),
    "sm_86": GpuGeneration("a10", 31.5e9, 14e9, 4),
    "sm_89": GpuGeneration("rtx-4090", 31.5e9, 25e9, 18),
    "sm_90": GpuGeneration("h100-sxm", 63e9, 25e9, 18),
    "sm_100": GpuGeneration("b200", 63e9, 50e9, 18, 3.2),
    "sm_103": GpuGeneration("b300", 121e9, 50e9, 18, 3.2),
    "sm_120": GpuGeneration("rtx-5090", 63e9, 50e9, 18),
    "sm_121": GpuGeneration("gb10", 63e9, 50e9, 18),
    "gfx90a": GpuGeneration("mi250x", 31.5e9, 50e9, 8),
    "gfx942": GpuGeneration("mi300x", 63e9, 64e9, 7),
    "gfx950": GpuGeneration("mi355x", 63e9, 76.8e9, 7),
}
_FEWER_LINKS = {"h800": 8}
"""These PEs have fewer NVLinks than the rest of their generation."""


@dataclass(frozen=True)
class GpuModel:
    """A GPU as a catalog PE, with the ways in which it is known to differ from that PE."""

    pe: str
    guess: str = ""
    """Why this PE was chosen, if the source does not name it."""
    listed_as: str = ""
    """The name that the source gives it, if the catalog has no GPU of that name."""
    name: str | None = None
    architecture: str | None = None
    memory_bytes: int | None = None
    bytes_per_s: float | None = None
    sm_count: int | None = None
    """If the number of SMs is given, the PE's rates are scaled to it."""

    @property
    def generation(self) -> GpuGeneration:
        usual = _GENERATIONS[catalog.architecture(nearest(catalog.architecture(self.pe)))]
        return usual._replace(fabric_links=_FEWER_LINKS.get(self.pe, usual.fabric_links))


def named(name: str) -> str | None:
    """Returns the catalog PE that a driver calls by this name, if there is one."""
    model = _BRANDS.sub("", name)
    return next((pe for text, pe in _BY_NAME.items() if re.fullmatch(text, model, re.I)), None)


def resembling(name: str) -> str | None:
    """Returns the catalog PE that is, or is nearest to, the GPU of a name that may be cut short."""
    model = _BRANDS.sub("", name)
    relatives = (pe for text, pe in _BY_FAMILY.items() if re.match(text, model, re.I))
    return named(name) or next(relatives, None) or named(re.split("[ -]", model)[0])


def is_unlike(name: str, architecture: str | None) -> bool:
    """Tells whether the GPU that a driver calls `name` is known to have another architecture."""
    pe = named(name)
    return pe is not None and architecture not in (None, catalog.architecture(pe))


def suits(pe: str, architecture: str | None) -> bool:
    """Tells whether a PE has this architecture, or else the catalog's nearest to it."""
    wanted = catalog.architecture(nearest(architecture))
    return architecture is None or catalog.architecture(pe) == wanted


def with_pci_id(device: int | None) -> str | None:
    """Returns the catalog PE that has this PCI device id, if there is one."""
    return _BY_PCI_ID.get(device or 0)


def nearest(architecture: str | None, *, beside_grace: bool = False) -> str:
    """Returns the catalog PE that best stands in for any GPU of an architecture."""
    if beside_grace and architecture in _BESIDE_GRACE:
        return _BESIDE_GRACE[architecture]
    if architecture in _GENERATIONS:
        return _GENERATIONS[architecture].pe
    if architecture and architecture.startswith("gfx"):
        # A Radeon, from gfx1010 on, is nearer to one die of an MI250X than to any later Instinct.
        return "mi300x" if re.match("gfx9[4-9]", architecture) else "mi250x"
    capability = compute_capability(architecture)
    if not capability:
        return UNKNOWN
    older = [name for name in _GENERATIONS if 0 < compute_capability(name) < capability]
    return _GENERATIONS[max(older, key=compute_capability, default="sm_70")].pe
