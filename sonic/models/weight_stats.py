"""Measures a weight's sparsity, and checks it against the pattern that is declared for it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from sonic.core.census import TileCensus
from sonic.core.dtypes import DType
from sonic.core.sparsity import Sparsity, Structured
from sonic.core.tiles import TILE, tiles_along
from sonic.kernels.mosaic.census import take_census
from sonic.kernels.mosaic.nm_statistics import nm_statistics
from sonic.kernels.mosaic.quantized import QuantizedTensor
from sonic.kernels.mosaic.reordering import find_reordering
from sonic.planner.ir.node import Node, Violation

_NEARLY_FULL = 0.9
"""The share of an N:M pattern's nonzeros that a weight needs to be said to have that pattern.

Any matrix with few nonzeros satisfies some N:M by chance.
"""
_DENSE_CODES = 0.75
"""A quantised weight with this share of nonzeros is called dense. int4 rounds many values to 0."""
_REORDERED = "reordered."
"""The arrays of a reordered census have this prefix. A saved model has none of them."""


@dataclass(frozen=True, eq=False)
class WeightStats:
    """All that planning needs to know of a weight's values."""

    census: TileCensus
    pattern: str
    """The sparsity as a user would write it, such as "2:4", "90%" or "dense"."""
    zero_rows: Tensor
    """Marks the rows that hold only zeros. It is on the host, as is `zero_cols`."""
    zero_cols: Tensor
    reordered: TileCensus | None = None
    """The census in better orders of rows and columns, if any were sought and found."""

    @classmethod
    def from_arrays(
        cls, shape: tuple[int, int], pattern: str, arrays: Mapping[str, Tensor]
    ) -> "WeightStats":
        """Rebuilds the statistics from what `arrays` returned."""

        def census(prefix: str) -> TileCensus:
            names = (prefix + one.name for one in fields(TileCensus)[1:])
            return TileCensus(shape, *(arrays[name].numpy() for name in names))

        reordered = census(_REORDERED) if _REORDERED + "formats" in arrays else None
        return cls(census(""), pattern, arrays["zero_rows"], arrays["zero_cols"], reordered)

    def arrays(self) -> dict[str, Tensor]:
        """Returns the tensors to store. Their names are part of the saved model's format."""
        listed = self.census.arrays()
        if self.reordered:
            listed |= {_REORDERED + name: array for name, array in self.reordered.arrays().items()}
        counted = {name: torch.tensor(array, device="cpu") for name, array in listed.items()}
        return counted | {"zero_rows": self.zero_rows, "zero_cols": self.zero_cols}

    def applied_to(self, layer: Node) -> Node:
        """Returns the planner's layer with these statistics filled in."""
        dead = int(self.zero_rows.sum())
        return replace(
            layer,
            census=self.census,
            pattern=self.pattern,
            dead_outputs=dead,
            reordered=self.reordered,
        )

    def in_dtype(self, dtype: DType) -> "WeightStats":
        reordered = self.reordered and self.reordered.in_dtype(dtype)
        return replace(self, census=self.census.in_dtype(dtype), reordered=reordered)

    def with_reordering(self, weight: Tensor | QuantizedTensor) -> "WeightStats":
        """Seeks better orders for the weight that these describe, as `sonic.plan` does."""
        found = find_reordering(weight, self.census) if isinstance(weight, Tensor) else None
        return self if found is None else replace(self, reordered=found.census)


def analyse_weight(weight: Tensor | QuantizedTensor) -> WeightStats:
    """Measures an [out, in] weight on its own device."""
    census = weight.census if isinstance(weight, QuantizedTensor) else take_census(weight)
    weight = _zeros_as_in(weight)
    nonzero = (weight != 0).view(torch.uint8)
    zero_rows = ~nonzero.amax(1).bool().cpu()
    zero_cols = ~nonzero.amax(0).bool().cpu()
    return WeightStats(census, _describe_pattern(weight, census), zero_rows, zero_cols)


def find_violation(weight: Tensor | QuantizedTensor, declared: Sparsity | None) -> Violation | None:
    """Returns how the weight breaks the declared pattern, or None if it keeps it."""
    if declared is None:
        return None
    weight = _zeros_as_in(weight)
    if isinstance(declared, Structured):
        return _n_of_m_violation(weight, declared)
    zeros = 1 - int(weight.count_nonzero()) / weight.numel()
    # A tool that prunes row by row rounds each row's share down.
    if zeros + 1 / weight.shape[1] > declared.zeros:
        return None
    return Violation(str(declared), f"only {zeros:.1%} of its entries are zero")


def _zeros_as_in(weight: Tensor | QuantizedTensor) -> Tensor:
    """Returns a matrix that is zero just where the weight is."""
    return weight.codes() if isinstance(weight, QuantizedTensor) else weight


def _n_of_m_violation(weight: Tensor, declared: Structured) -> Violation | None:
    """Finds the first group with too many nonzeros, unless enough tiles keep the pattern."""
    rows, cols = weight.shape
    group = declared.group
    counts = pad(weight != 0, (0, -cols % group)).reshape(rows, -1, group).sum(2, dtype=torch.int16)
    overfull = counts > declared.kept
    if not overfull.any():
        return None
    row, index = divmod(int(overfull.flatten().byte().argmax()), overfull.shape[1])
    found = f"a group has {int(counts[row, index])} nonzeros"
    if declared.share < 1:
        bad_rows, bad_groups = overfull.nonzero().T
        bad_tiles = (bad_rows // TILE * tiles_along(cols) + bad_groups * group // TILE).unique()
        tiles = tiles_along(rows) * tiles_along(cols)
        good_tiles = tiles - len(bad_tiles)
        if good_tiles >= round(declared.share * tiles):
            return None
        found = f"only {good_tiles / tiles:.0%} of its tiles keep it, and {found}"
    return Violation(str(declared), found, (row, index * group))


def _describe_pattern(weight: Tensor, census: TileCensus) -> str:
    density = int(census.nonzeros.sum()) / weight.numel()
    fits = census.fits_two_four
    if density > 0.995:
        return "dense"
    if fits.all() and density > 0.4:
        return "2:4"
    for width, most in nm_statistics(weight).most.items() if density else ():
        if most < width <= weight.shape[1] and density >= _NEARLY_FULL * most / width:
            return f"{most}:{width}"
    share = fits.sum() / (tiles_along(weight.shape[0]) * tiles_along(weight.shape[1]))
    if share and density >= _NEARLY_FULL * (1 - share / 2):
        return f"2:4@{share:.0%}"
    if not weight.is_floating_point() and density > _DENSE_CODES:
        return "dense"
    return f"{100 * (1 - density):.3g}%"
