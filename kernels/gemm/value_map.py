"""Finds where a kernel keeps each of its weight's values, and writes new values there.

No layout describes itself. The weight is laid out again with each entry's number as its value, and
the numbers are read back from the kernel's buffers. So the map cannot disagree with the layout.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sonic.kernels.formats.scattered import index_dtype
from sonic.kernels.formats.zeros import as_words, marked
from sonic.kernels.gemm.interface import Buffered

ValueCopy = Callable[[Tensor], object]
"""This writes some of a contiguous vector of values into one buffer."""

RUN = 8
"""So many neighbours in a buffer, which are neighbours among the values too, share one index."""
_CACHED = 1 << 16
"""So many values stay in a CPU's cache while they are dealt out."""


@dataclass(frozen=True, eq=False)
class Runs:
    """Says which values a buffer holds, in runs of one length."""

    buffer: Tensor
    """This is [runs, length]. It may hold a pattern too, and may be wider than the values."""
    places: Tensor | None
    """These are the runs that hold values, unless all do."""
    sources: Tensor | None
    """These are the values at which the runs start, unless they follow each other from 0."""

    @property
    def count(self) -> int:
        return len(self.buffer if self.places is None else self.places)

    def copy(self, values: Tensor) -> None:
        """Writes the values with plain PyTorch."""
        length = self.buffer.shape[1]
        if self.sources is None:
            picked = values[: self.count * length]
        elif length == 1:
            picked = values.index_select(0, self.sources)
        else:
            picked = values.unfold(0, length, 1).index_select(0, self.sources)
        picked = picked.view(-1, length).to(self.buffer.dtype)
        if self.places is None:
            marked(picked, out=self.buffer)
        else:
            self.buffer.squeeze(1).index_copy_(0, self.places.long(), marked(picked).squeeze(1))


def labels(numbers: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yields the numbers a digit at a time, as ordinary values of alternating signs.

    There are at least two digits, so a buffer holds a value exactly where their layouts differ.
    """
    bits = _digit_bits(dtype)
    words = as_words(torch.empty(0, dtype=dtype, device="cpu")).dtype
    for digit in range(max(-(-len(numbers).bit_length() // bits), 2)):
        own = numbers >> digit * bits & (1 << bits) - 1
        label = (own + _least_label(dtype)).to(words).view(dtype)
        yield -label if digit % 2 else label


def find_runs(part: Buffered, labelled: Sequence[Buffered], dtype: torch.dtype) -> list[Runs]:
    """Maps the buffers of `part`, given the same weight as it is laid out with each of `labels`.

    It also turns to +0.0 whatever fills the tiles, so that from now on -0.0 is a stored zero.
    """
    found = []
    for other in labelled:
        patterns = zip(part.buffers.pattern, other.buffers.pattern, strict=True)
        assert part.layout == other.layout
        assert all(own.equal(its) for own, its in patterns)
    for buffers in zip(*(one.buffers.values for one in (part, *labelled)), strict=True):
        own, *probes = (_flat(buffer, dtype) for buffer in buffers)
        digits = [as_words(probe.to(dtype)) for probe in probes]
        is_value = digits[0] != digits[1]
        as_words(own).copy_(as_words(own).where(is_value, as_words(probes[0])))
        places = is_value.nonzero()[:, 0]
        sources = torch.zeros_like(places)
        for digit, words in enumerate(digits):
            unsigned = words[places].long() & torch.iinfo(words.dtype).max
            sources += unsigned - _least_label(dtype) << digit * _digit_bits(dtype)
        found += _in_runs(own, places, sources)
    return found


def _digit_bits(dtype: torch.dtype) -> int:
    return min(8 * dtype.itemsize - 2, 30)


def _least_label(dtype: torch.dtype) -> int:
    """Gives the bits of a value from which all labels are normal and finite."""
    return 1 << 8 * dtype.itemsize - 4


def _flat(buffer: Tensor, dtype: torch.dtype) -> Tensor:
    """Views a buffer as a vector of floats, in the order of its memory."""
    flat = (buffer if buffer.is_contiguous() else buffer.T).view(-1)
    return flat if flat.is_floating_point() else flat.view(dtype)


def _in_runs(buffer: Tensor, places: Tensor, sources: Tensor) -> list[Runs]:
    """Describes `buffer[places] = values[sources]` with as few indices as it can."""
    count = len(places)
    if not count:
        return []
    is_filled = int(places[-1]) == count - 1
    breaks = ((places.diff() != 1) | (sources.diff() != 1)).cumsum(0)
    breaks = torch.cat([breaks.new_zeros(1), breaks])
    last = breaks[RUN - 1 :]
    is_first = (last == breaks[: len(last)]) & (places[: len(last)] % RUN == 0)
    firsts = is_first.nonzero()[:, 0]
    # A CPU fills a buffer from single values faster than it places runs of them.
    is_plain = is_filled and (buffer.is_cpu or not (breaks[-1] or sources[0]))
    if is_plain or 2 * RUN * len(firsts) < count:
        return [_runs(buffer[:, None], places, sources)]
    is_left = torch.ones_like(places, dtype=torch.bool)
    is_left[firsts[:, None] + torch.arange(RUN, device=places.device)] = False
    whole = buffer[: len(buffer) // RUN * RUN].view(-1, RUN)
    runs = [_runs(whole, places[firsts] // RUN, sources[firsts])]
    if is_left.any():
        runs.append(_runs(buffer[:, None], places[is_left], sources[is_left]))
    return runs


def _runs(buffer: Tensor, places: Tensor, sources: Tensor) -> Runs:
    """Leaves out whichever indices only count up. The places ascend."""
    count = len(places)
    length = buffer.shape[1]
    index = index_dtype(len(buffer), int(sources.max()))
    is_in_order = sources.equal(torch.arange(0, count * length, length, device=sources.device))
    if int(places[-1]) == count - 1:
        return Runs(buffer[:count], None, None if is_in_order else sources.to(index))
    if buffer.is_cpu:
        # A transposed buffer would take each value from another page. torch copies by int64.
        order = (sources // _CACHED).argsort(stable=True)
        places, sources = places[order], sources[order]
    else:
        places = places.to(index)
    return Runs(buffer, places, None if is_in_order else sources.to(index))
