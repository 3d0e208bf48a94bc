"""The cases that `sonic bench mosaic` measures, and the speed-ups that it holds Sonic to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from sonic.bench.weights import TileMix
from sonic.core.dtypes import DType

CaseWeight = tuple[int, int] | str
"""The (out, in) shape of a random weight, or the name of a matrix that is nearly all zeros."""

# These shapes are from the evaluation of STOICC, which runs mixed tiles on a fork of Triton.
LARGE = (
    *((21504, 7168), (36864, 9216), (9216, 36864), (36864, 12288), (12288, 49152)),
    *((49152, 12288), (8192, 28672), (28672, 8192), (16384, 53248), (53248, 16384)),
)
SMALL = ((4096, 4096), (14336, 4096), (4096, 14336))
LLAMA_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
"""These are Llama-3-8B's layers as servers fuse them: QKV, output, gate and up, and down."""
AWKWARD = ((768, 768), (1536, 576), (2048, 2048), (4096, 4096), (11008, 4096), (5000, 3000))
MATRICES = (
    *("banded-10", "banded-100", "power-law-10", "power-law-100"),
    # These are from the SuiteSparse collection, and the Cora and PubMed citation graphs.
    *("bcspwr10.mtx", "bcsstk13.mtx", "bips98_606.mtx", "cora.mtx", "cryg2500.mtx.gz"),
    *("lp_e226.mtx", "n1024-l1.mtx", "plskz362.mtx", "pubmed.mtx", "zenios.mtx"),
)


@dataclass(frozen=True)
class KernelCase:
    """One weight and batch that are timed."""

    shape: CaseWeight
    dtype: DType
    mix: TileMix
    batch: int
    kernel: str | None
    """The code path to force. Without one, Sonic is timed as a user gets it."""
    weights: str | None = None
    """How Sonic's weight is quantised, if it is, as `--weights` names that."""
    activations: str | None = None
    """The type to which Sonic may round `x`."""
    planned_batch: int | None = None
    """The batch that the layer is planned for, if that is not the one it is called with."""

    def __str__(self) -> str:
        shape = self.shape
        weight = shape if isinstance(shape, str) else f"{shape[0]}x{shape[1]}, {self.mix}"
        types = f"{self.weights} with {self.dtype} x" if self.weights else self.dtype
        rounding = f" or {self.activations}" if self.activations else ""
        planned = f" (planned for {self.planned_batch})" if self.planned_batch else ""
        return f"{weight}, {types}{rounding}, batch {self.batch}{planned}"


@dataclass(frozen=True)
class CaseGroup:
    """Every combination of some shapes, dtypes, mixes and batches, with their targets."""

    name: str
    shapes: Sequence[CaseWeight]
    batches: Sequence[int]
    targets: Mapping[str, float | None]
    """The least speed-up that is wanted over each peer. One with None is shown batch by batch."""
    mixes: Sequence[TileMix] = (TileMix(),)
    kernel: str | None = None
    every_case: bool = False
    """Whether the targets hold for the worst case, and not for the geometric mean."""
    dtypes: Sequence[DType] = (DType.FP16, DType.BF16)
    most_kept: float | None = None
    """The largest share of the dense weight's bytes that a layer may keep."""
    weights: str | None = None
    activations: str | None = None
    judged_at: Mapping[str, int] = field(default_factory=dict)
    """The batch to which a peer's target applies, if not to all."""
    worst_target: float | None = None
    """The least speed-up that is wanted in any one case, over each peer that has a target."""
    planned_batch: int | None = None
    h200_targets: Mapping[str, float] = field(default_factory=dict)
    """These replace some of the targets on an H200, whose faster memory helps cuBLAS more."""
    row: str = ""
    """What tells it from other groups of the same name, which `--only` selects together."""

    def cases(self, quick: bool) -> list[KernelCase]:
        """Returns the cases. A quick run takes only the first shape and the first dtype."""
        settings = self.kernel, self.weights, self.activations, self.planned_batch
        return [
            KernelCase(shape, dtype, mix, batch, *settings)
            for shape in self.shapes[: 1 if quick else None]
            for dtype in self.dtypes[: 1 if quick else None]
            for mix in self.mixes
            for batch in self.batches
        ]


def _unstructured(zeros: float, targets: Mapping[str, float], most_kept: float) -> CaseGroup:
    name = f"unstructured-{100 * zeros:.0f}"
    mixes = [TileMix(0, zeros=zeros)]
    return CaseGroup(name, LARGE, (16,), targets, mixes, dtypes=[DType.FP16], most_kept=most_kept)


def _gap(
    zeros: float,
    batches: Sequence[int],
    target: float,
    *,
    shapes: Sequence[CaseWeight] = ((16384, 8192),),
    on_h200: float | None = None,
    planned_batch: int | None = None,
) -> CaseGroup:
    """Returns a row of the `gaps` group, which holds the cases that are hardest for Sonic."""
    planned = f", planned for {planned_batch}" if planned_batch else ""
    return CaseGroup(
        "gaps",
        shapes,
        batches,
        {"cublas": target},
        [TileMix(0, zeros=zeros)],
        every_case=True,
        dtypes=[DType.FP16],
        planned_batch=planned_batch,
        h200_targets={"cublas": on_h200 or target},
        row=f"{zeros:.0%} zeros at batch {' and '.join(map(str, batches))}{planned}",
    )


_QWEN_MLP = ((29568, 8192), (8192, 29568))
_quantized = partial(CaseGroup, dtypes=[DType.FP16])
_DENSE = (TileMix(0),)
_FEW = LARGE[6:8]

GROUPS = (
    CaseGroup("large-decode", LARGE, (1, 16, 32), {"cublas": 1.92, "cusparselt": 1.07}),
    CaseGroup("large-decode-25", LARGE, (16,), {"cublas": 1.19}, [TileMix(0.25)]),
    CaseGroup("large-decode-50", LARGE, (16,), {"cublas": 1.36}, [TileMix(0.5)]),
    CaseGroup("large-decode-75", LARGE, (16,), {"cublas": 1.58}, [TileMix(0.75)]),
    CaseGroup("small-decode", SMALL, (16,), {"cublas": 1.60, "cusparselt": 1.10}),
    CaseGroup("middle", SMALL + LARGE, (64, 128, 256, 512), {"cusparselt": 1.00}),
    CaseGroup("large-prefill", LARGE, (2048, 4096), {"cublas": 1.55, "cusparselt": 1.03}),
    CaseGroup("large-prefill-50", LARGE, (4096,), {"cublas": 1.15}, [TileMix(0.5)]),
    CaseGroup("half-empty", LARGE, (16,), {"cublas": 1.9, "bsr": 1.0}, [TileMix(0, empty=0.5)]),
    CaseGroup("uneven", LARGE, (16,), {"even": 1 / 1.05}, [TileMix(0.75, bunched=True)]),
    CaseGroup("ampere-decode", LARGE, (16,), {"cublas": 1.5}, kernel="ampere"),
    CaseGroup(
        "any-weight",
        AWKWARD,
        (1, 48, 300, 4096),
        {"cublas": 0.97},
        [TileMix(0), TileMix(0.2), TileMix(0.5), TileMix(1)],
        every_case=True,
    ),
    _unstructured(0.5, {"cublas": 1.25}, most_kept=0.58),
    _unstructured(0.7, {"cublas": 1.6}, most_kept=0.38),
    # cuSPARSE is at its best here, and takes many milliseconds on the fuller weights.
    _unstructured(0.9, {"cublas": 2.4, "cusparse": 1.0}, most_kept=0.21),
    CaseGroup("matrices", MATRICES, (16, 128), {"cusparse": 1.2}, dtypes=[DType.FP32]),
    CaseGroup(
        "any-matrix", MATRICES, (16, 128), {"cusparse": 0.8}, every_case=True, dtypes=[DType.FP32]
    ),
    CaseGroup(
        "regions",
        LARGE[:4],
        (16,),
        {"cublas": 1.3, "bitmap": 1.3},
        [TileMix(regions=True)],
        dtypes=[DType.FP16],
    ),
    _gap(0.5, (16,), 1.5, shapes=_QWEN_MLP, on_h200=1.3),
    _gap(0.7, (16,), 2.2, shapes=_QWEN_MLP, on_h200=1.8),
    _gap(0.9, (16,), 3.6, shapes=_QWEN_MLP, on_h200=3.0),
    _gap(0.95, (1, 16), 4.5),
    _gap(0.5, (64,), 1.0),
    _gap(0.99, (256,), 1.3),
    _gap(0.8, (2048,), 0.9, planned_batch=16),
    CaseGroup("gaps", [(27648, 9216)], (16,), {"cusparselt": 1.0}, dtypes=[DType.FP16], row="2:4"),
    _quantized(
        "fp8-decode",
        LARGE,
        (1, 16, 32),
        {"cublas": 3.15, "fp8": 1.57, "cusparselt-fp8": 1.04},
        weights="fp8",
    ),
    _quantized(
        "int4-decode",
        LARGE,
        (1, 16),
        {"cublas": 4.8, "humming": 1.6},
        weights="int4",
        judged_at={"humming": 16},
    ),
    _quantized("int4-dense", LARGE, (1, 16), {"humming": 1.15}, _DENSE, weights="int4"),
    _quantized("fp8-decode-50", LARGE, (16,), {"fp8": 1.2}, [TileMix(0.5)], weights="fp8"),
    _quantized(
        "fp8-prefill",
        LARGE,
        (2048, 4096),
        {"cusparselt-fp8+round": 1.0, "fp8+round": 1.5},
        weights="fp8",
        activations="fp8",
    ),
    _quantized(
        "fp8-8b",
        LLAMA_8B,
        (1, 16, 32, 64, 128, 256, 512),
        {"fp8+round": 1.35, "fp8": 1.35},
        weights="fp8",
        activations="fp8",
        worst_target=1.0,
    ),
    *(
        _quantized(
            name,
            _FEW,
            (16, 2048),
            dict.fromkeys(("cublas", "fp8", "fp8+round")),
            mixes,
            weights=weights,
            activations=activations,
        )
        for name, mixes, weights, activations in (
            ("int8", (TileMix(),), "int8", "int8"),
            ("fp8-dense", _DENSE, "fp8", "fp8"),
            ("fp8-block", _DENSE, "fp8-block", "fp8"),
        )
    ),
)
