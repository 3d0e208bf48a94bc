"""Analyses a weight's tiles and N:M patterns, and what storing it as a mosaic would gain."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from sonic.core.census import Blocks, TileCensus
from sonic.core.cost.matmul import at_worst, kernel_seconds
from sonic.core.device import Device
from sonic.core.dtypes import DType, ValueType
from sonic.core.errors import SonicError
from sonic.core.formatting import counted, format_bytes, format_seconds, format_table
from sonic.core.matmul import Matmul, Storage
from sonic.core.narrow import Narrow, precision_of, types_title
from sonic.core.tiles import TILE, Format
from sonic.kernels.mosaic.entries import Entries, as_matrix
from sonic.kernels.mosaic.mosaic import inspect
from sonic.kernels.mosaic.nm_statistics import NMStatistics, nm_statistics
from sonic.kernels.mosaic.quantized import QuantizedTensor
from sonic.kernels.mosaic.reordering import find_reordering
from sonic.planner.cost.accuracy import device_accuracy
from sonic.planner.explain.irregular import Irregularity
from sonic.planner.ir.usage import BatchMix

_NEAR_MISS_GROUPS = 8
"""A tile nearly is 2:4 if at most this many of its 4,096 groups have over two nonzeros."""


@dataclass(frozen=True)
class WeightInspection:
    """All that `sonic inspect` reports, as text through `str` and as JSON through `to_dict`."""

    census: TileCensus
    """The weight's tiles as `sonic.pack` stores them, which may be reordered."""
    is_reordered: bool
    dtype: DType
    statistics: NMStatistics
    """The N:M statistics of the weight in its own order."""
    transposed_is_two_four: bool
    device: Device
    batch: int
    narrow: Narrow | None = None
    """How the weight is quantised, if it is. Dense then means dense at the same precision."""

    @classmethod
    def of(cls, weight: object, device: Device, batch: int) -> "WeightInspection":
        """Analyses a weight, with times predicted for one device at one batch."""
        quantized = weight if isinstance(weight, QuantizedTensor) else None
        matrix = as_matrix(weight) if quantized is None else quantized.codes()
        if not all(matrix.shape):
            raise SonicError(f"the weight has shape {tuple(matrix.shape)}. Give one with entries.")
        whole = quantized or inspect(matrix)
        census = whole.census
        found = None if quantized else find_reordering(matrix, census)
        if found:
            census = found.census
        if isinstance(matrix, Tensor):
            transposed = nm_statistics(matrix.T)
        else:
            transposed = nm_statistics(Entries(matrix.pattern.transposed(), matrix.values))
        dtype = DType.parse(whole.dtype)
        narrow = quantized.quantization.narrow if quantized else None
        statistics = nm_statistics(matrix)
        return cls(
            census,
            found is not None,
            dtype,
            statistics,
            not transposed.surplus,
            device,
            batch,
            narrow,
        )

    @property
    def nonzeros(self) -> int:
        return int(self.census.nonzeros.sum())

    @property
    def tile_bytes(self) -> dict[str, int]:
        """The bytes that the tiles of each format take."""
        return {f.value: self.census.nbytes(f, self._values) for f in Format}

    @property
    def scale_bytes(self) -> int:
        return int(self.narrow.scales.nbytes(*self.census.shape)) if self.narrow else 0

    @property
    def _values(self) -> ValueType:
        return self.narrow.type if self.narrow else self.dtype

    @property
    def nbytes(self) -> int:
        return sum(self.tile_bytes.values()) + self.scale_bytes

    @property
    def dense_bytes(self) -> int:
        return math.ceil(math.prod(self.census.shape) * self._values.nbytes) + self.scale_bytes

    @cached_property
    def seconds(self) -> float:
        """The predicted time of the mosaic, as it is or expanded, whichever is faster."""
        whole = self.census.whole()
        if self.is_reordered:
            return self._seconds(whole, Storage.REORDERED)
        expanded_s = self._seconds(whole.expanded(), Storage.EXPANDED)
        return min(self._seconds(whole, Storage.MOSAIC), expanded_s)

    @cached_property
    def dense_seconds(self) -> float:
        return self._seconds(self.census.whole(), Storage.DENSE)

    @property
    def calibrated(self) -> bool:
        return device_accuracy(self.device).calibrated

    @property
    def irregularity(self) -> Irregularity | None:
        """What an irregular size costs a plain weight. A quantised one is never padded."""
        if self.narrow:
            return None
        return Irregularity(self.census.shape, self.dtype, self.device, BatchMix.parse(self.batch))

    def _seconds(self, blocks: Blocks, storage: Storage) -> float:
        matmul = Matmul(blocks, precision_of(self.dtype, self.narrow), storage, self.batch)
        return float(kernel_seconds(matmul, self.device).item())

    def to_dict(self) -> dict[str, Any]:
        statistics = self.statistics
        first = self.statistics.first
        return {
            "shape": list(self.census.shape),
            "dtype": self.dtype.value,
            "weights": self.narrow and str(self.narrow),
            "nonzeros": self.nonzeros,
            "patterns": statistics.patterns,
            "reordered": self.is_reordered,
            "census": self.census.counts,
            "tile_bytes": self.tile_bytes,
            "nbytes": self.nbytes,
            "dense_bytes": self.dense_bytes,
            "pe": self.device.name,
            "batch": self.batch,
            "seconds": self.seconds,
            "dense_seconds": self.dense_seconds,
            "calibrated": self.calibrated,
            "irregular": self.irregularity.to_dict() if self.irregularity else None,
            "missed_two_four": {
                "groups": int(statistics.violations.sum()),
                "surplus_nonzeros": statistics.surplus,
                "first": first and list(first),
                "fits_transposed": self.transposed_is_two_four,
            },
        }

    def __str__(self) -> str:
        rows, cols = self.census.shape
        patterns = ", ".join(self.statistics.patterns)
        share = 100 * self.nonzeros / (rows * cols)
        types = types_title(self.dtype, [self.narrow])
        heading = f"{rows}×{cols} {types}, {counted(self.nonzeros, 'nonzero')} ({share:.3g}%)"
        kept = f"It keeps {patterns}." if patterns else "It keeps none of the usual N:M patterns."
        remarks = [*self._speed_remarks(), *self._two_four_remarks()]
        return "\n\n".join([f"{heading}\n{kept}", self._table(), "\n".join(remarks)])

    def _table(self) -> str:
        counts = self.census.counts
        rows = [
            (
                name,
                f"{n:,}",
                f"{n / sum(counts.values()):.1%}",
                format_bytes(self.tile_bytes.get(name, 0)),
            )
            for name, n in counts.items()
        ]
        return format_table([("format", f"{TILE}×{TILE} tiles", "share", "bytes"), *rows])

    def _speed_remarks(self) -> Iterator[str]:
        """Says what the mosaic saves in bytes and in time."""
        if self.is_reordered:
            yield "These are its tiles once rows and columns are reordered to gather them."
        share = self.nbytes / self.dense_bytes
        yield f"A mosaic takes {format_bytes(self.nbytes)}, {share:.0%} of dense."
        yield (
            f"At batch {self.batch} on one {self.device.name}, that is predicted to take "
            f"{format_seconds(self.seconds)} against {format_seconds(self.dense_seconds)}: "
            f"{self.dense_seconds / self.seconds:.2f}× the speed of dense."
        )
        if not self.calibrated:
            yield "Those times rest on datasheet figures, not calibrated on this machine."
        if not self.narrow and at_worst(self.seconds, self.batch, self.dtype) >= self.dense_seconds:
            yield "That is no sure gain, so a plan keeps it dense if there is room."
        if self.irregularity:
            yield str(self.irregularity)

    def _two_four_remarks(self) -> Iterator[str]:
        """Says where and by how much the weight misses 2:4, if it does."""
        statistics = self.statistics
        if statistics.first is None:
            return
        row, col = statistics.first
        if self.is_reordered:
            yield "In its own order:"
        yield (
            f"{counted(len(statistics.violations), 'tile')} missed 2:4, through "
            f"{counted(int(statistics.violations.sum()), 'group')} of four with over two nonzeros. "
            f"The first is in row {row}, columns {col} to {col + 3}."
        )
        yield (
            f"To be 2:4 throughout, it would lose {counted(statistics.surplus, 'nonzero')} "
            f"({100 * statistics.surplus / self.nonzeros:.3g}%)."
        )
        near = int((statistics.violations <= _NEAR_MISS_GROUPS).sum())
        if near:
            yield f"{counted(near, 'tile')} missed by {_NEAR_MISS_GROUPS} groups or fewer."
        if self.transposed_is_two_four:
            yield "Its transpose is 2:4. If it is stored as [in, out], transpose it."
