"""Reads the topology XML of NCCL and RCCL: a dump, or a vendor's file of PCI devices alone.

Elements mean what they do in NCCL's src/graph/topo.cc. A dump holds one host, or else all the
hosts of a job that share an NVLink domain, such as the trays of an NVL72.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from xml.etree.ElementTree import Element, ParseError, fromstring
from xml.parsers.expat import ErrorString

from sonic.core.errors import SonicError
from sonic.topologies.importers import gpu_models
from sonic.topologies.importers.clues import Clues, read_clues
from sonic.topologies.importers.gpu_models import GpuModel
from sonic.topologies.importers.host import (
    MOST_GPUS,
    Host,
    Pair,
    PcieLevel,
    PcieNode,
    on_switch,
)

_GPU_CLASSES = ("0x03", "0x12")
"""These PCI classes are those of display controllers and of accelerators."""
_AMD = 0x1002
_GPU_VENDORS = (None, 0, 0x10DE, _AMD)
"""A GPU's PCI vendor is NVIDIA or AMD, or else is not given."""
_NIC_CLASS = "0x02"
_NOT_SWITCH_CLASSES = (*_GPU_CLASSES, "0x068001")
"""NCCL takes a link that leads to neither a GPU nor a CPU to lead to an NVSwitch."""
_LEAST_NIC_MEGABITS = 25_000
"""A NIC of fewer Mb/s than this is taken to be for management, and not for collectives."""
_DEEPEST = 16
_DUMP = "Dump the whole topology, by running with NCCL_TOPO_DUMP_FILE=topo.xml."

_HostHashes = Mapping[Element, str | None]
"""It gives the host of each element, since bus ids and the names of NICs repeat between hosts."""


def read_xml(text: str, source: str, pe: str | None) -> Host:
    """Reads the host that a topology describes. `pe` names the catalog PE that its GPUs are."""
    system = _parse(text, source)
    hosts = {part: cpu.get("host_hash") for cpu in system.iter("cpu") for part in cpu.iter()}
    gpus = _gpus(system, hosts, source)
    numbers = {gpu: number for number, gpu in enumerate(gpus)}
    sockets = [_pcie_tree(cpu, PcieLevel.SOCKET, numbers, source, 0) for cpu in system.iter("cpu")]
    tree = PcieNode(PcieLevel.HOST, tuple(sockets))
    if sorted(tree.gpus) != list(range(len(gpus))):
        raise SonicError(
            f"{source}: has a GPU that is not under one <cpu> by way of <pci>. {_DUMP}"
        )
    direct, switched, assumptions = _fabric(gpus, hosts, source)
    host_count = len({hosts[gpu] for gpu in gpus} - {None})
    if host_count > 1 and len(switched) < len(gpus):
        raise SonicError(
            f"{source}: describes several hosts that no NVSwitch joins. Give the topology of one."
        )
    if host_count > 1:
        assumptions.append(
            f"The {host_count} hosts share an NVLink domain, so they are one node. The dump shows "
            "only the GPUs of its job; raise the count if the rack has more."
        )
    if any(len(gpu.findall("gpu")) > 1 for gpu in gpus):
        assumptions.append("A GPU that is split among several ranks is taken whole.")
    if all(gpu.find("gpu") is None for gpu in gpus) and len(gpus) > 1:
        assumptions.append(
            "The source lists only PCI devices, so it would not show NVLink. If the GPUs have "
            "it, import a dump made with NCCL_TOPO_DUMP_FILE, or the output of nvidia-smi topo -m."
        )
    models, remarks = _clues(text, gpus).settle(pe, GpuModel(gpu_models.UNKNOWN))
    return Host(models, tree, direct, switched, *_nics(system, hosts), (*assumptions, *remarks))


def _parse(text: str, source: str) -> Element:
    """Parses only the <system> element, which skips a shell prompt and any declared entity."""

    def blanked(piece: str) -> str:
        return "\n" * piece.count("\n")

    first, *commented = text.split("<!--")
    halves = (piece.partition("-->") for piece in commented)
    text = first + "".join(blanked(comment) + rest for comment, _, rest in halves)
    before, start, rest = text.partition("<system")
    inside, end, after = rest.partition("</system>")
    if "<system" in after:
        raise SonicError(f"{source}: holds several topologies. Give that of one host.")
    try:
        return fromstring(blanked(before) + start + inside + end)
    except ParseError as error:
        line = error.position[0]
        problem = ErrorString(error.code)
        raise SonicError(
            f"{source}:{line}: not valid XML: {problem}. Give the whole file."
        ) from None


def _gpus(system: Element, hosts: _HostHashes, source: str) -> list[Element]:
    """Returns the GPUs' <pci> elements, in the order of their ranks or else of their addresses."""
    devices = list(system.iter("pci"))
    gpus = [pci for pci in devices if pci.find("gpu") is not None] or [
        pci
        for pci in devices
        if pci.get("class", "").startswith(_GPU_CLASSES) and _number(pci, "vendor") in _GPU_VENDORS
    ]
    if not gpus:
        unclassed = sum("class" not in pci.attrib for pci in devices)
        cause = (
            f"none of its {unclassed} PCI devices says what it is" if unclassed else "it has none"
        )
        raise SonicError(f"{source}: no GPU can be found, as {cause}. {_DUMP}")
    if len(gpus) > MOST_GPUS:
        raise SonicError(f"{source}: has {len(gpus):,} GPUs, and the limit is {MOST_GPUS}. {_DUMP}")
    [((_, address), uses)] = Counter((hosts.get(gpu), _address(gpu)) for gpu in gpus).most_common(1)
    if uses > 1:
        raise SonicError(f'{source}: {uses} GPUs have the busid "{address}". {_DUMP}')

    def order(pci: Element) -> tuple[int, int, str]:
        gpu = _details(pci)
        return _number(gpu, "rank") or 0, _number(gpu, "dev") or 0, _address(pci)

    return sorted(gpus, key=order)


def _pcie_tree(
    element: Element, level: PcieLevel, numbers: Mapping[Element, int], source: str, depth: int
) -> PcieNode:
    """Builds the PCIe tree under an element. `numbers` gives each GPU's index."""
    if depth > _DEEPEST:
        raise SonicError(f"{source}: nests more than {_DEEPEST} PCI switches. {_DUMP}")
    if element in numbers:
        return PcieNode(PcieLevel.GPU, gpu=numbers[element], bytes_per_s=_pcie_bytes_per_s(element))
    below = (
        _pcie_tree(pci, PcieLevel.SWITCH, numbers, source, depth + 1)
        for pci in element.findall("pci")
    )
    return PcieNode(level, tuple(below), bytes_per_s=_pcie_bytes_per_s(element))


def _pcie_bytes_per_s(pci: Element) -> float | None:
    """Returns the bandwidth of a device's PCIe link, if its speed and width are given."""
    speed = re.match(r"\s*(\d{1,3}(?:\.\d+)?)\s*GT/s", pci.get("link_speed", ""), re.IGNORECASE)
    lanes = _number(pci, "link_width")
    if not speed or not float(speed[1]) or not lanes:
        return None
    # From 3.0 on the line code is 128/130, which datasheets round. In 6.0 a flit's share is data.
    gigatransfers = float(speed[1])
    line_code = 8 / 10 if gigatransfers <= 5 else 63 / 64 if gigatransfers <= 32 else 242 / 256
    return gigatransfers * 1e9 * lanes * line_code / 8


def _fabric(
    gpus: list[Element], hosts: _HostHashes, source: str
) -> tuple[dict[Pair, int], dict[int, int], list[str]]:
    """Returns each pair's direct links, each GPU's links to an NVSwitch, and the assumptions."""
    numbers = {(hosts[gpu], _address(gpu)): number for number, gpu in enumerate(gpus)}
    sides: Counter[Pair] = Counter()
    switched = [0] * len(gpus)
    assumptions = []
    for number, gpu in enumerate(gpus):
        for link in (child for child in _details(gpu) if child.tag in ("nvlink", "xgmi")):
            count = _number(link, "count")
            if count is None:
                raise SonicError(f"{source}: a <{link.tag}> of GPU {number} has no count. {_DUMP}")
            other = numbers.get((hosts[gpu], link.get("target", "").lower()))
            target_class = link.get("tclass", "")
            if other is None and target_class and not target_class.startswith(_NOT_SWITCH_CLASSES):
                switched[number] += count
            elif other == number:
                assumptions.append("Links that lead from a GPU back to itself are left out.")
            elif other is not None and count:
                sides[number, other] += count
    direct = {(min(pair), max(pair)): max(n, sides[pair[::-1]]) for pair, n in sides.items()}
    return direct, on_switch(switched, assumptions), assumptions


def _clues(text: str, gpus: list[Element]) -> Clues:
    """Returns what the XML and the text around it say of the GPUs. The XML goes first."""
    # A job may use only some GPUs, in any order. "dev" is the number that nvidia-smi gives each.
    devs = (_number(_details(gpu), "dev") for gpu in gpus)
    numbers = [place if dev is None else dev for place, dev in enumerate(devs)]
    architecture = _architecture(gpus[0])
    vendor = _number(gpus[0], "vendor")
    if architecture:
        is_amd = architecture.startswith("gfx")
    else:
        is_amd = vendor == _AMD if vendor else "Instinct" in text
    clues = read_clues(text, numbers, amd=(architecture or "gfx942") if is_amd else None)
    pasted = zip(gpus, clues.models or (None,) * len(gpus), clues.sizes, strict=True)
    models = tuple(_model(*each) for each in pasted)
    return replace(clues, models=models, architecture=architecture, sizes=(None,) * len(gpus))


def _model(pci: Element, named: GpuModel | None, memory_bytes: int | None) -> GpuModel:
    """Finds a GPU's catalog PE by its PCI id, the text around the XML, or its architecture."""
    pe = gpu_models.with_pci_id(_number(pci, "device"))
    architecture = _architecture(pci)
    like = gpu_models.nearest(architecture, beside_grace=_details(pci).find("c2c") is not None)
    if named and named.listed_as and not gpu_models.resembling(named.listed_as):
        named = replace(named, pe=like)
    if named and not gpu_models.suits(named.pe, architecture):
        # The text is of some other GPU, and so is any memory that it lists.
        is_mention = named.guess and not named.listed_as
        memory_bytes = memory_bytes if is_mention else None
        named = None
    said = f"says only {architecture}" if architecture else "does not name the GPU"
    model = GpuModel(pe) if pe else named or GpuModel(like, f"the source {said}")
    return replace(model, memory_bytes=memory_bytes or model.memory_bytes)


def _architecture(pci: Element) -> str | None:
    """Returns the architecture that a device's <gpu> element states, if it states one."""
    gpu = _details(pci)
    gcn = gpu.get("gcn", "").partition(":")[0]
    if gcn:
        # Older files give gfx90a as 910, with the last digit in decimal.
        return "gfx90a" if gcn == "910" else f"gfx{gcn.removeprefix('gfx')}"
    capability = _number(gpu, "sm")
    return f"sm_{capability}" if capability else None


def _nics(system: Element, hosts: _HostHashes) -> tuple[int, float | None]:
    """Returns the number and the bytes/s of the NICs of the speed that carries most in all."""
    megabits = {}
    for net in system.iter("net"):
        # net="0" marks the parts of a fused NIC, and "_dma" a second path to the same port.
        if net.get("net") != "0":
            name = net.get("name", "").removesuffix("_dma") or net.get("dev")
            megabits[hosts.get(net), name] = _number(net, "speed") or 0
    if not any(megabits.values()):  # A vendor's file gives no speeds.
        return sum(pci.get("class", "").startswith(_NIC_CLASS) for pci in system.iter("pci")), None
    counts = Counter(speed for speed in megabits.values() if speed >= _LEAST_NIC_MEGABITS)
    best = max(counts, key=lambda speed: (speed * counts[speed], speed), default=0)
    return counts[best], best * 1e6 / 8


def _details(pci: Element) -> Element:
    """Returns the <gpu> element of a device, or an empty one if it has none."""
    gpu = pci.find("gpu")
    return Element("gpu") if gpu is None else gpu


def _address(pci: Element) -> str:
    return pci.get("busid", "").lower()


def _number(element: Element, key: str) -> int | None:
    """Returns an attribute as a decimal or hexadecimal integer, or None if it is neither."""
    text = element.get(key, "").strip().lower()
    if re.fullmatch(r"0x[0-9a-f]{1,8}", text):
        return int(text, 16)
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else None
