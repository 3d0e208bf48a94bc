"""Finds what the text around a topology says of its GPUs.

People paste a topology together with the output of nvidia-smi, rocm-smi, lspci, or the collect_env
script of PyTorch, vLLM or SGLang. These name the GPUs, which the topology itself seldom does.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sonic.topologies import catalog
from sonic.topologies.importers import gpu_models
from sonic.topologies.importers.gpu_models import GpuModel

_WORDS = r"[\w/-]+(?: (?!On\b|Off\b|\d+ ?MiB)[\w/-]+){0,6}"
"""A product's name ends at punctuation, a wide gap or nvidia-smi's next column."""
_NAME = re.compile(
    r"\b(?:NVIDIA |AMD )?"
    r"(?:(?:NVIDIA|Tesla|Instinct) (?=[A-Z]{1,2}\d|RTX|TITAN|DGX Display)"
    rf"|(?:GeForce|Quadro|Radeon) (?=[A-Z\d])|(?=A100-(?:SXM|PCIE))){_WORDS}"
)
"""Matches a GPU's name anywhere. Old drivers name an A100 without its maker."""
_LISTED_NAME = re.compile(
    r"(?!(?<=\d )\S)\s*+"
    rf"(?:(?i:Card Series):\s*+(?!0x|N/A)|(?=(?:NVIDIA|GRID) [A-Z]|.*\(UUID))({_WORDS})"
)
"""Matches any other name where a list of GPUs has one, but not a count, as in "2 NVIDIA GPUs"."""
_NVIDIA_WORDS = re.compile(r"NVIDIA|GeForce|Quadro|Tesla|10de:")
_AMD_WORDS = re.compile(r"Radeon|Instinct|gfx|1002:")
_SIZE_IN_NAME = re.compile(r"\b([1-9]\d{0,2})GB\b")
_LSPCI_NAME = re.compile(r"NVIDIA Corporation \w+ \[(?!10de)([^]]{1,60})\]")
_NUMBERS = re.compile(r"GPU ?\[?(\d{1,4}(?:,\d{1,4})*)\]?\s*:|^\W*(\d{1,4})[, ]")
"""Matches the GPUs that a line is about, as in "GPU 0,1: ", "GPU[0] :" or "|  0  "."""
_LABEL = re.compile(
    r"Product Name +:|MARKET_NAME:|GPU models and configuration *:|^(?=.*, \d+ MiB)"
    r"|(?:(?<=VGA compatible )|(?<=3D ))controller"
)
"""Matches what goes before a name in the lists that have the GPUs in order, without numbers."""
_PCI_ID = re.compile(
    r"(?:\b10de:|\b1002:|NVIDIA Corporation Device |(?:Card Model|Device.ID):\s*0x)([0-9a-f]{4})\b",
    re.IGNORECASE,
)
_MENTION = re.compile(
    r"(?:(?<![a-z0-9])|(?<=[1-9]x))(G?[ABHV][1238]00|H20|L40S|MI\d{3}X)(?![a-z0-9]|:\d)",
    re.IGNORECASE,
)
"""Matches a model that is mentioned in passing, as in "8xH20" or the host name "dgx-a100-3"."""
_UUID = re.compile(r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b", re.IGNORECASE)
"""Matches a UUID, whose digits may spell "a100" or "b200" by chance."""
_TABLE_MEMORY = re.compile(r"MiB */ *([1-9]\d{2,6}) ?MiB")
_REPORT_MEMORY = re.compile(r"^ {0,4}FB Memory Usage\s+Total *: *([1-9]\d{2,6}) MiB", re.MULTILINE)
"""Matches a GPU's size in `nvidia-smi -q`, which indents those of slices further."""
_AMD_SMI_MEMORY = re.compile(r"(?:VRAM:(?:\s+\w+: .*){0,3}?\s+SIZE: |\d/)([1-9]\d{2,6}) MB")
_ROCM_SMI_MEMORY = re.compile(r"VRAM Total Memory \(B\): ([1-9]\d{7,12})\b")
_CAPABILITY = re.compile(r"Compute Capability *: *(\d{1,2})\.(\d)", re.IGNORECASE)
_GFX = re.compile(r"(?<![=;\w])gfx(?:9|1\d)[0-9a-f]{2}\b")
"""Matches AMD's architectures, but not as the build targets that a variable lists."""
_NVLINK_5 = re.compile(r"Link \d+: 5\d(\.\d+)? GB/s")
"""`nvidia-smi nvlink -s` shows such a rate only from Blackwell on."""


@dataclass(frozen=True)
class Clues:
    """What a paste says of its GPUs, apart from their links."""

    gpus: int
    models: tuple[GpuModel, ...]
    """The model of each GPU, or nothing if the paste names none."""
    architecture: str | None
    sizes: tuple[int | None, ...]
    """The bytes of each GPU's memory, where the paste shows them."""
    remarks: tuple[str, ...]

    def settle(self, pe: str | None, guess: GpuModel) -> tuple[tuple[GpuModel, ...], list[str]]:
        """Returns each GPU's model and any remark. The user's `pe` goes first, and `guess` last."""
        # Variants of one GPU differ in memory, as does the same GPU with and without ECC.
        models = tuple(
            replace(model, memory_bytes=size or model.memory_bytes)
            for model, size in zip(self.models or (guess,) * self.gpus, self.sizes, strict=True)
        )
        if not pe:
            return models, list(self.remarks)
        others = {model.listed_as if model.guess else model.pe for model in models} - {pe, ""}
        if not others and not gpu_models.suits(pe, self.architecture):
            others = {str(self.architecture)}
        remarks = [
            f"The GPUs are {pe}, as asked, but the source names {one}." for one in sorted(others)
        ]
        # To ask for one catalog PE in place of another is to ask for its memory too.
        asked = (
            GpuModel(pe, memory_bytes=model.memory_bytes if model.guess or model.pe == pe else None)
            for model in models
        )
        return tuple(asked), [*self.remarks, *remarks]


def read_clues(text: str, numbers: Sequence[int], *, amd: str | None = None) -> Clues:
    """Reads what a paste says of the GPUs that its maker's tools give these numbers.

    `amd` is their likely architecture if they are AMD's, and None if they are NVIDIA's.
    """
    # The other maker's GPU may drive the display, but it is not in the topology.
    text = (_NVIDIA_WORDS if amd else _AMD_WORDS).sub("", text)
    architecture = _architecture(text)
    models = _models(text, numbers, architecture, amd)
    shown = _sizes(text)
    sizes: tuple[int | None, ...] = (None,) * len(numbers)
    remarks = []
    if len(shown) > max(numbers):
        sizes = tuple(shown[number] for number in numbers)
    elif len(set(shown)) == 1 and len(set(models)) <= 1:
        sizes = (shown[0],) * len(numbers)
    elif shown:
        remarks.append("The source shows the memory of only some GPUs, so none of it is used.")
    return Clues(len(numbers), models, architecture, sizes, tuple(remarks))


def _architecture(text: str) -> str | None:
    """Returns the architecture that the text states, if it states just one."""
    architectures = {f"sm_{major}{minor}" for major, minor in _CAPABILITY.findall(text)}
    architectures |= set(_GFX.findall(text))
    if not architectures and _NVLINK_5.search(text):
        architectures = {"sm_100"}
    return architectures.pop() if len(architectures) == 1 else None


def _sizes(text: str) -> list[int]:
    """Returns the bytes of the GPUs' memories in order, from the tool that shows most of them."""
    in_mebibytes = [
        # The sizes under this title are those of slices.
        _TABLE_MEMORY.findall(text.partition("MIG devices")[0]),
        _REPORT_MEMORY.findall(text),
        _queried_mebibytes(text),
        _AMD_SMI_MEMORY.findall(text),
    ]
    lists = [[int(size) << 20 for size in sizes] for sizes in in_mebibytes]
    return max(*lists, list(map(int, _ROCM_SMI_MEMORY.findall(text))), key=len)


def _queried_mebibytes(text: str) -> list[str]:
    """Returns the column memory.total of `nvidia-smi --query-gpu`, with or without its header."""
    before, title, rows = text.partition("memory.total")
    if title:
        column = before.rpartition("\n")[2].count(",")
        row = rf"^(?:[^,\n]*,){{{column}}} *([1-9]\d{{3,6}})(?: MiB)?(?:,|\s*$)"
        return re.findall(row, rows, re.MULTILINE)
    if re.search(r"memory\.(used|free|reserved)", text):
        return []
    cells = (
        re.findall(r", ([1-9]\d{3,6}) MiB", row) for row in text.splitlines() if _NAME.search(row)
    )
    return [max(sizes, key=int) for sizes in cells if sizes]


def _models(
    text: str, numbers: Sequence[int], architecture: str | None, amd: str | None
) -> tuple[GpuModel, ...]:
    """Returns each GPU's model from the best evidence: a list, a name or PCI id, or a mention."""
    lines = text.splitlines()
    stated = {gpu: own for line in lines if (own := _architecture(line)) for gpu in _about(line)}
    numbered: dict[int, GpuModel] = {}
    lists: dict[str, list[GpuModel]] = {}
    found: list[GpuModel] = []
    for line in lines:
        gpus = _about(line)
        label = _NUMBERS.search(line) or _LABEL.search(line)
        own = stated.get(gpus[0], architecture) if gpus else architecture
        model = _on_line(line, label, own or amd)
        if not model:
            continue
        found.append(model)
        for gpu in gpus:
            # nvidia-smi's own table cuts names short, so a whole name elsewhere replaces one.
            if numbered.setdefault(gpu, model).guess and not model.guess:
                numbered[gpu] = model
        if not gpus and (label or _NAME.match(line)):
            lists.setdefault(label[0] if label else "", []).append(model)
    whole = (dict(enumerate(models)) for models in lists.values() if len(models) == len(numbers))
    for listing in (numbered, *whole):
        if listing.keys() >= set(numbers):
            if len(set(listing.values())) > 1:
                return tuple(listing[gpu] for gpu in numbers)
            break
    listed = [model for model in numbered.values() if not model.guess]
    certain = [model for model in found if not model.guess]
    # A driver that does not know a GPU calls it "Graphics", which says less than a mention does.
    telling = [model for model in found if "Graphics" not in model.listed_as]
    best = listed or certain or telling or _mentions(text, architecture) or found
    candidates = list(dict.fromkeys(best))
    if len({model.pe for model in candidates}) > 1:
        candidates = [replace(candidates[0], guess="the source names it first of several")]
    return tuple(candidates[:1]) * len(numbers)


def _about(line: str) -> list[int]:
    """Returns the numbers of the GPUs that a line is about."""
    numbers = _NUMBERS.search(line)
    return [int(gpu) for gpu in (numbers[1] or numbers[2]).split(",")] if numbers else []


def _on_line(line: str, label: re.Match[str] | None, architecture: str | None) -> GpuModel | None:
    """Returns the GPU whose PCI id or name a line has. `label` marks it as one of a list."""
    device = _PCI_ID.search(line)
    pe = device and gpu_models.with_pci_id(int(device[1], 16))
    if pe:
        return GpuModel(pe)
    listed = label and _LISTED_NAME.match(line, label.end())
    names = _NAME.findall(line) or _LSPCI_NAME.findall(line) or ([listed[1]] if listed else [])
    # Outside a list of GPUs, what looks like an unknown name may be any product.
    if not names or not (label or gpu_models.resembling(names[0])):
        return None
    return _model(names[0], architecture)


def _model(name: str, architecture: str | None) -> GpuModel:
    """Returns the catalog PE of this name, or else the nearest with the reason for it."""
    known = gpu_models.named(name)
    if known:
        return GpuModel(known)
    like = gpu_models.resembling(name)
    guess = f'it is the nearest to "{name}"' if like else f'the catalog has nothing like "{name}"'
    size = _SIZE_IN_NAME.search(name)
    memory_bytes = int(size[1]) << 30 if size else None
    pe = like or gpu_models.nearest(architecture)
    return GpuModel(pe, guess, listed_as=name, memory_bytes=memory_bytes)


def _mentions(text: str, architecture: str | None) -> list[GpuModel]:
    """Returns the models that are mentioned in passing, if they have the stated architecture."""
    return [
        GpuModel(pe, f'the source mentions "{word}"')
        for word in dict.fromkeys(_MENTION.findall(_UUID.sub("", text)))
        if (pe := gpu_models.resembling(word)) and architecture in (None, catalog.architecture(pe))
    ]
