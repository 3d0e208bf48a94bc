"""Finds which code paths this computer gets and why, and tests each against float64."""

import os
import platform
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from enum import StrEnum
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist

from sonic.api.hardware_profile import profile_own_host
from sonic.api.peer_profile import PeerProfile, profile_local_gpus
from sonic.api.run.check import relative_error
from sonic.codec.codec import Codec
from sonic.codec.dispatch import fused_on
from sonic.core.dtypes import DType, NarrowType
from sonic.core.errors import SonicError, SonicWarning
from sonic.core.formatting import counted, format_table
from sonic.core.precision import Precision
from sonic.core.tiles import TILE
from sonic.distributed.groups import is_rank
from sonic.kernels.gemm.dispatch import offered_paths
from sonic.kernels.gemm.interface import torch_dtype
from sonic.kernels.jit.cuda import architecture_of, has_driver
from sonic.kernels.mosaic.quantization import LARGEST_UNSCALED
from sonic.kernels.mosaic.quantize import quantize
from sonic.measure.versions import DISTRIBUTION, installed_version
from sonic.models.prune.tensor import prune
from sonic.nn.devices import choose_devices, shown_own_gpu
from sonic.nn.shard import ShardLinear
from sonic.topologies.local import local_ranks
from sonic.topologies.machine import LOCAL, Machine

_CPU = torch.device("cpu")
_EXTRAS = {
    "huggingface_hub": "reads models by their hub ids",
    "transformers": "builds Hugging Face models",
}
"""The optional packages, and what each is for."""
_NEEDS = {
    "hopper": "an NVIDIA GPU of sm_90",
    "ampere": "an NVIDIA GPU of sm_80 or later",
    "portable": "a GPU",
}
"""The hardware that each GPU code path needs."""


class Status(StrEnum):
    """The outcome of one check."""

    OK = "ok"
    ABSENT = "absent"
    """This computer lacks the hardware or the package that it needs."""
    FAILED = "failed"
    """It should work here, and does not."""


@dataclass(frozen=True)
class Diagnostic:
    """The outcome of checking one code path, backend or package, and the reason for it."""

    name: str
    status: Status
    reason: str


@dataclass(frozen=True)
class DeviceDiagnosis:
    """The code paths of one device."""

    device: str
    name: str
    architecture: str | None
    kernels: dict[str, str | None]
    """The path that a mosaic took in each dtype when none was forced, or None if it failed."""
    paths: list[Diagnostic]
    """A check of each path, forced in fp16, and then of any dtype that failed unforced."""
    codec: list[Diagnostic]
    quantized: list[Diagnostic]
    """A check of each type of quantised weight, on the best path that should run it."""

    def __str__(self) -> str:
        taken = "; ".join(
            f"{path or 'nothing'} in {', '.join(dtypes)}"
            for path, dtypes in groupby(self.kernels, self.kernels.get)
        )
        about = ", ".join(filter(None, [self.name, self.architecture]))
        rows = [
            *_rows(self.paths),
            *_rows(self.quantized, "weights, "),
            *_rows(self.codec, "codec, "),
        ]
        return f"{self.device} ({about})\n  A mosaic runs on {taken}.\n{format_table(rows)}"


@dataclass(frozen=True)
class Diagnosis:
    """All that `sonic doctor` reports, as text through `str` and as JSON through `to_dict`."""

    versions: dict[str, str | None]
    device: str
    """The device on which a plan for `local` runs."""
    notes: list[str]
    devices: list[DeviceDiagnosis]
    backends: list[Diagnostic]
    peers: PeerProfile | None
    """The collectives among this computer's GPUs, if it has several."""
    extras: list[Diagnostic]

    @property
    def healthy(self) -> bool:
        """Whether every code path that should work here does."""
        checks = [
            check
            for found in self.devices
            for check in (*found.paths, *found.quantized, *found.codec)
        ]
        return all(check.status is not Status.FAILED for check in (*checks, *self.backends))

    def to_dict(self) -> dict[str, Any]:
        return {"healthy": self.healthy, **asdict(self)}

    def __str__(self) -> str:
        versions = [f"{name} {v}" if v else f"no {name}" for name, v in self.versions.items()]
        parts = [
            ", ".join(versions),
            "\n  ".join([f'A plan for "{LOCAL}" runs on {self.device}.', *self.notes]),
            *map(str, self.devices),
            f"Between ranks\n{format_table(_rows(self.backends))}",
            *([str(self.peers)] if self.peers and self.peers.times else []),
            f"Optional\n{format_table(_rows(self.extras))}",
        ]
        return "\n\n".join(parts)


def _rows(checks: list[Diagnostic], prefix: str = "") -> list[tuple[str, str, str]]:
    return [(prefix + check.name, check.status, check.reason) for check in checks]


def diagnose() -> Diagnosis:
    """Checks the CPU, one GPU of each model, the distributed backends and the optional packages."""
    machine = Machine.load(LOCAL)
    gpus = _gpus()
    chosen = choose_devices(machine, _CPU, None, pes=[0])
    notes = [*_notes(machine, gpus), chosen.caveat, *machine.definition.assumptions]
    # A context takes memory on its GPU, so the first of each model stands for the others.
    models = {torch.cuda.get_device_name(gpu): gpu for gpu in reversed(gpus)}
    tried = [gpu for gpu in gpus if gpu in models.values()]
    symmetric, peers = _symmetric_check(gpus)
    return Diagnosis(
        versions={
            "sonic": installed_version(DISTRIBUTION),
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "triton": _triton_version(),
        },
        device=str(chosen.home),
        notes=list(filter(None, notes)),
        devices=[_diagnose_device(device) for device in (*tried, _CPU)],
        backends=[*_backend_checks(gpus), symmetric],
        peers=peers,
        extras=[_extra_check(name, use) for name, use in _EXTRAS.items()],
    )


def _gpus() -> list[torch.device]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.device("cuda", index) for index in range(count)]


def _notes(machine: Machine, gpus: list[torch.device]) -> Iterator[str]:
    """Says which GPUs NVIDIA's driver and torch each find."""
    pe = machine.pes[0]
    if pe.kind == "gpu":
        yield f"NVIDIA's driver shows {counted(len(machine.pes), 'GPU')}, and PE 0 is {pe.name}."
    if not gpus:
        yield f"torch finds no GPU: {_why_no_gpu()}."
    elif pe.kind == "cpu":
        yield (
            f"torch finds {counted(len(gpus), 'GPU')} and NVIDIA's driver none. To use a GPU, "
            "plan for a catalog machine or a machine file."
        )


def _why_no_gpu() -> str:
    if not (torch.version.cuda or torch.version.hip):
        return "it was built for CPUs only"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f'CUDA_VISIBLE_DEVICES is "{visible}"'
    if not has_driver():
        return "NVIDIA's driver is not installed"
    return f"NVIDIA's driver shows none, or is too old for CUDA {torch.version.cuda}"


def _backend_checks(gpus: list[torch.device]) -> list[Diagnostic]:
    """Checks that torch was built with NCCL and gloo, without starting a process group."""
    unbuilt = "this torch was built without it"
    nccl = Diagnostic("nccl", Status.OK, "is in this torch, for ranks on GPUs")
    gloo = Diagnostic("gloo", Status.OK, "is in this torch, for ranks on CPUs")
    if not (dist.is_nccl_available() and gpus):
        nccl = Diagnostic("nccl", Status.ABSENT, unbuilt if gpus else "needs a GPU")
    return [nccl, gloo if dist.is_gloo_available() else Diagnostic("gloo", Status.ABSENT, unbuilt)]


def _symmetric_check(gpus: list[torch.device]) -> tuple[Diagnostic, PeerProfile | None]:
    """Checks and times symmetric memory among torchrun's ranks, or else on a rank for each GPU."""
    if gpus and not dist.is_nccl_available():
        return Diagnostic("symmetric", Status.ABSENT, "needs NCCL to be checked against"), None
    if 0 < len(gpus) < local_ranks() and not shown_own_gpu(len(gpus)):
        return Diagnostic("symmetric", Status.ABSENT, "needs a GPU for each rank"), None
    try:
        if gpus and is_rank():
            found = profile_own_host()[-1:]
        else:
            found = [profile_local_gpus(len(gpus))] if len(gpus) > 1 else []
    except SonicError as error:
        return Diagnostic("symmetric", Status.FAILED, " ".join(str(error).split())), None
    if not found:
        needs = "two ranks or more on the first host's GPUs" if is_rank() else "two GPUs or more"
        return Diagnostic("symmetric", Status.ABSENT, f"needs {needs}"), None
    [peers] = found
    status = Status.FAILED if peers.failed else Status.ABSENT if peers.problem else Status.OK
    reason = peers.problem or f"gives NCCL's bits among {peers.members} GPUs"
    return Diagnostic("symmetric", status, reason), peers


def _extra_check(name: str, use: str) -> Diagnostic:
    if find_spec(name) is None:
        return Diagnostic(name, Status.ABSENT, f"{use}; install sonic-planner[models]")
    return Diagnostic(name, Status.OK, f"{use}; version {installed_version(name) or 'unknown'}")


def _triton_version() -> str | None:
    """Reads Triton's version from the module, since several distributions provide it."""
    try:
        return str(import_module("triton").__version__)
    except (ImportError, AttributeError):
        return None


def _diagnose_device(device: torch.device) -> DeviceDiagnosis:
    """Runs a matmul on each of a device's code paths and in each dtype, and tries the codec."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    architecture = architecture_of(device)
    offered = offered_paths(device, Precision.of(DType.FP16))
    paths = [
        _attempt(path, partial(_try_path, device, path))
        if path in offered
        else Diagnostic(path, Status.ABSENT, f"needs {_NEEDS[path]}")
        for path in dict.fromkeys([*_NEEDS, *offered])
    ]
    kernels: dict[str, str | None] = dict.fromkeys(dtype.value for dtype in DType)

    def take(dtype: DType) -> str:
        kernels[dtype.value], said = _multiply(device, dtype, None)
        return said

    unforced = [_attempt(dtype.value, partial(take, dtype)) for dtype in DType]
    paths += [check for check in unforced if check.status is Status.FAILED]
    quantized = [
        _attempt(type.value, partial(_try_quantized, device, offered[0], type))
        for type in LARGEST_UNSCALED
    ]
    codec = _codec_checks(device)
    return DeviceDiagnosis(str(device), name, architecture, kernels, paths, codec, quantized)


def _attempt(name: str, trial: Callable[[], str]) -> Diagnostic:
    """Runs a trial that returns what it showed, and reports any error as a failed check."""
    try:
        return Diagnostic(name, Status.OK, trial())
    except Exception as error:  # noqa: BLE001 (drivers and compilers fail in many ways; it is shown)
        cause = error.__cause__ if isinstance(error, SonicError) and error.__cause__ else error
        return Diagnostic(name, Status.FAILED, " ".join(str(cause).split()) or type(cause).__name__)


def _try_path(device: torch.device, path: str) -> str:
    return _multiply(device, DType.FP16, path)[1]


def _try_quantized(device: torch.device, path: str, type: NarrowType) -> str:
    return f"on {path}, {_multiply(device, DType.FP16, path, type)[1]}"


def _multiply(
    device: torch.device, dtype: DType, forced: str | None, narrow: NarrowType | None = None
) -> tuple[str, str]:
    """Runs a small matmul, and returns the path that ran and a sentence on its error."""
    like = torch_dtype(dtype)
    pruned = prune(_noise(2 * TILE, 4 * TILE).to(like), "2:4@50%")
    weight = pruned if narrow is None else quantize(pruned, narrow)
    x = _noise(16, 4 * TILE).to(device, like)
    layer = ShardLinear(weight, device=device, kernel=forced)
    error = relative_error(layer(x), x, weight, None)
    # A NaN compares as false, and must fail.
    if not error < dtype.tolerance:
        raise SonicError(f"gave an error of {error:.1e}, where {dtype.tolerance:g} is allowed")
    return layer.kernel, f"a product in {dtype} has an error of {error:.1e}"


def _codec_checks(device: torch.device) -> list[Diagnostic]:
    """Adds two compressed tensors with the codec that a device gets, and checks the bound."""

    def trial() -> str:
        values = _noise(TILE, TILE).to(device)
        with warnings.catch_warnings():
            # The codec tells of a kernel that it cannot build by a warning.
            warnings.simplefilter("error", SonicWarning)
            compressed = Codec().compress(values)
            doubled = compressed + compressed
            restored = doubled.decompress()
            norm = float(doubled.l2_norm())
        off = max(float((restored - 2 * values).norm()), abs(norm - 2 * float(values.norm())))
        if not off <= doubled.error_bound:
            raise SonicError(f"was off by {off:.1e}, where its bound is {doubled.error_bound:.1e}")
        return "a compressed sum is within its error bound"

    try:
        if device.type == "cuda" and fused_on(device):
            return [_attempt("fused", trial)]
    except ImportError as error:
        return [Diagnostic("fused", Status.FAILED, f"cannot import Triton ({error})")]
    absent = Diagnostic("fused", Status.ABSENT, f"needs Triton and {_NEEDS['ampere']}")
    return [absent, _attempt("torch", trial)]


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), device="cpu")
