"""What `sonic bench mosaic` measures, and the speed-ups it holds Sonic to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sonic.core.dtypes import DType

Shape = tuple[int, int]

# From the evaluation of STOICC, which runs mixed tiles on a fork of Triton.
LARGE = (
    *((21504, 7168), (36864, 9216), (9216, 36864), (36864, 12288), (12288, 49152)),
    *((49152, 12288), (8192, 28672), (28672, 8192), (16384, 53248), (53248, 16384)),
)
SMALL = ((4096, 4096), (14336, 4096), (4096, 14336))
AWKWARD = ((768, 768), (1536, 576), (2048, 2048), (4096, 4096), (11008, 4096), (5000, 3000))
MATRICES = (
    *("banded-10", "banded-100", "power-law-10", "power-law-100"),
    # From the SuiteSparse collection, and the Cora and PubMed citation graphs.
    *("bcspwr10.mtx", "bcsstk13.mtx", "bips98_606.mtx", "cora.mtx", "cryg2500.mtx.gz"),
    *("lp_e226.mtx", "n1024-l1.mtx", "plskz362.mtx", "pubmed.mtx", "zenios.mtx"),
)


@dataclass(frozen=True)
class Mix:
    """The shares of tiles that are 2:4 and empty. The rest are dense, but for `zeros`."""

    two_four: float = 1.0
    empty: float = 0.0
    bunched: bool = False
    """Whether the dense tiles fill the top rows, instead of lying at random."""
    zeros: float = 0.0
    regions: bool = False
    """Whether it is four quarters, as in `REGIONS`, and nothing else here counts."""

    def __str__(self) -> str:
        if self.regions:
            return "four regions"
        shares = {"2:4": self.two_four, "empty": self.empty, "zeros": self.zeros}
        return (
            ", ".join(f"{share:.0%} {name}" for name, share in shares.items() if share) or "dense"
        )


REGIONS = (Mix(0), Mix(1), Mix(0, zeros=0.7), Mix(0, zeros=0.999))


@dataclass(frozen=True)
class Case:
    shape: Shape | str
    """Or the name of a matrix that is nearly all zeros."""
    dtype: DType
    mix: Mix
    batch: int
    kernel: str | None
    """A forced code path. Without one, Sonic is timed as a user gets it."""


@dataclass(frozen=True)
class Group:
    name: str
    shapes: Sequence[Shape | str]
    batches: Sequence[int]
    targets: Mapping[str, float]
    """The speed-up wanted over each peer."""
    mixes: Sequence[Mix] = (Mix(),)
    kernel: str | None = None
    every_case: bool = False
    """Whether the targets hold for the worst case, and not for the geometric mean."""
    dtypes: Sequence[DType] = (DType.FP16, DType.BF16)
    most_kept: float | None = None
    """The share of the dense bytes that a layer may keep."""

    def cases(self, quick: bool) -> list[Case]:
        return [
            Case(shape, dtype, mix, batch, self.kernel)
            for shape in self.shapes[: 1 if quick else None]
            for dtype in self.dtypes[: 1 if quick else None]
            for mix in self.mixes
            for batch in self.batches
        ]


def _unstructured(zeros: float, targets: Mapping[str, float], most_kept: float) -> Group:
    name, mixes = f"unstructured-{100 * zeros:.0f}", [Mix(0, zeros=zeros)]
    return Group(name, LARGE, (16,), targets, mixes, dtypes=[DType.FP16], most_kept=most_kept)


GROUPS = (
    Group("large-decode", LARGE, (1, 16, 32), {"cublas": 1.92, "cusparselt": 1.07}),
    Group("large-decode-25", LARGE, (16,), {"cublas": 1.19}, [Mix(0.25)]),
    Group("large-decode-50", LARGE, (16,), {"cublas": 1.36}, [Mix(0.5)]),
    Group("large-decode-75", LARGE, (16,), {"cublas": 1.58}, [Mix(0.75)]),
    Group("small-decode", SMALL, (16,), {"cublas": 1.60, "cusparselt": 1.10}),
    Group("middle", SMALL + LARGE, (64, 128, 256, 512), {"cusparselt": 1.00}),
    Group("large-prefill", LARGE, (2048, 4096), {"cublas": 1.55, "cusparselt": 1.03}),
    Group("large-prefill-50", LARGE, (4096,), {"cublas": 1.15}, [Mix(0.5)]),
    Group("half-empty", LARGE, (16,), {"cublas": 1.9, "bsr": 1.0}, [Mix(0, empty=0.5)]),
    Group("uneven", LARGE, (16,), {"even": 1 / 1.05}, [Mix(0.75, bunched=True)]),
    Group("ampere-decode", LARGE, (16,), {"cublas": 1.5}, kernel="ampere"),
    Group(
        "any-weight",
        AWKWARD,
        (1, 48, 300, 4096),
        {"cublas": 0.97},
        [Mix(0), Mix(0.2), Mix(0.5), Mix(1)],
        every_case=True,
    ),
    _unstructured(0.5, {"cublas": 1.25}, most_kept=0.58),
    _unstructured(0.7, {"cublas": 1.6}, most_kept=0.38),
    # cuSPARSE is at its best here, and takes many milliseconds on the fuller weights.
    _unstructured(0.9, {"cublas": 2.4, "cusparse": 1.0}, most_kept=0.21),
    Group("matrices", MATRICES, (16, 128), {"cusparse": 1.2}, dtypes=[DType.FP32]),
    Group(
        "any-matrix", MATRICES, (16, 128), {"cusparse": 0.8}, every_case=True, dtypes=[DType.FP32]
    ),
    Group(
        "regions",
        LARGE[:4],
        (16,),
        {"cublas": 1.3, "bitmap": 1.3},
        [Mix(regions=True)],
        dtypes=[DType.FP16],
    ),
)
