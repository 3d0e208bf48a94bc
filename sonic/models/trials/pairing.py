"""Proposes that two stages are an MLP or an attention, and proves it by running parts of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import torch
from torch import Tensor, nn

from sonic.core.alignment import is_irregular, padded_size
from sonic.models.layers.form import indices, repeating_last
from sonic.models.sites import Site, is_watched
from sonic.models.trials.branches import has_one_path, has_untried_options
from sonic.models.trials.rehearsal import Attributes, Cut, Rehearsal, rehearse
from sonic.models.trials.understudy import Inputs
from sonic.planner.models.blocks import Block, Section
from sonic.planner.steps import Span

_HEAD_SIZE = ("head_dim", "attention_head_size", "head_size", "key_value_proj_dim", "d_head")
_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head", "kv_heads")
_GROUP = ("num_key_value_groups", "n_rep")
_INNER_WIDTH = ("split_size", "all_head_size", "inner_dim")
_WIDTH = (*_INNER_WIDTH, "embed_dim", "hidden_size", "n_embd", "d_model", "dim")


@dataclass(frozen=True)
class Pairing:
    block: Block
    counters: tuple[tuple[nn.Module, str], ...] = ()
    """The attributes in which an attention keeps its number of heads, or a multiple of that."""
    parent: nn.Module | None = None
    """The module whose call was tried."""
    first: tuple[Site, ...] = ()

    def attributes(self, units: Span) -> Attributes:
        """Their values for a shard that has only these heads."""
        counts = _counts(self.block, units)
        return {(module, name): counts[name] for module, name in self.counters}


def find_pairing(
    model: nn.Module,
    first: Sequence[Site],
    last: Site,
    record: Rehearsal,
    sites: Mapping[nn.Module, Site],
) -> Pairing | None:
    """`first` read one tensor, and `last` was the next layer to be called."""
    parent = _parent(model, [*first, last], record)
    if parent is None or "forward" in vars(parent):
        return None
    inner = [module for module in parent.modules() if module is not parent]
    if any(map(is_watched, inner)):
        return None
    holders = [parent, *(module for module in inner if module not in sites)]
    if not (proposals := list(_proposals([s.shape[0] for s in first], last.shape[1], holders))):
        return None
    trial = _Trial(parent, record.inputs[parent][0], first, last, sites)
    for pairing in proposals:
        block, group = pairing.block, pairing.block.group
        if not block.is_attention and has_untried_options(parent, record.inputs[parent][0]):
            continue
        # An odd cut, so that an MLP that ties neighbouring features together fails.
        cut = (block.units // group // 3 | 1) * group
        spans = Span(0, cut), Span(cut, block.units)
        if cut < block.units and not all(trial.holds(pairing, span) for span in spans):
            continue
        splits_groups = group > 1 and trial.holds(pairing, Span(group - 1, group))
        if cut < block.units or splits_groups:
            widens = block.widens and (
                not is_irregular(block.units)
                or (all(map(has_one_path, holders)) and trial.holds_wider(block))
            )
            block = replace(block, splits_groups=splits_groups, widens=widens)
            return replace(pairing, block=block, parent=parent, first=tuple(first))
    return None


def _parent(model: nn.Module, sites: Sequence[Site], record: Rehearsal) -> nn.Module | None:
    """The smallest module that holds them all and was called, if that happened just once."""
    levels = zip(*(site.name.split(".") for site in sites), strict=False)
    path = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]
    for depth in reversed(range(len(path) + 1)):
        if calls := record.inputs.get(module := model.get_submodule(".".join(path[:depth]))):
            return module if len(calls) == 1 else None
    return None


def _proposals(rows: Sequence[int], cols: int, holders: Sequence[nn.Module]) -> Iterator[Pairing]:
    numbers = [(m, k, v) for m in holders for k, v in vars(m).items() if type(v) is int and v > 0]
    sizes = [value for _, name, value in numbers if name in _HEAD_SIZE]
    sizes += [cols // value for _, name, value in numbers if name in _HEADS and cols % value == 0]
    if set(rows) == {cols} or list(rows) == [2 * cols]:
        yield Pairing(Block.mlp(cols, layers=len(rows), stacked=rows[0] // cols))
    for size in dict.fromkeys(sizes):
        for block in _attentions(rows, cols, size):
            whole = _counts(block, Span(0, block.units))
            found = tuple((m, name) for m, name, value in numbers if whole.get(name) == value)
            yield Pairing(block, found)
            # A width may also be that of the input, which stays whole.
            few = tuple(one for one in found if one[1] not in _WIDTH[len(_INNER_WIDTH) :])
            yield from [Pairing(block, few)] if few != found else ()


def _attentions(rows: Sequence[int], cols: int, size: int) -> Iterator[Block]:
    if any(length % size for length in (*rows, cols)):
        return
    heads, counts = cols // size, [length // size for length in rows]
    if len(rows) > 1 and not any(heads % count for count in counts):
        sections = (Section(layer, 0, size, heads // count) for layer, count in enumerate(counts))
        yield Block(heads, size, tuple(sections), is_attention=True)
    keys, odd = divmod(counts[0] - heads, 2)
    if len(rows) == 1 and keys > 0 and not odd and heads % keys == 0:
        yield Block.attention(heads, size, heads // keys, stacked=True)
        if keys == heads:
            yield Block(heads, size, (Section(0, 0, 3 * size),), is_attention=True)


def _counts(block: Block, units: Span) -> dict[str, int]:
    keys = -(-units.stop // block.group) - units.start // block.group
    values = units.length, keys, units.length // keys, units.length * block.width
    kinds = zip((_HEADS, _KEY_HEADS, _GROUP, _WIDTH), values, strict=True)
    return {name: value for names, value in kinds for name in names}


class _Trial:
    """Holds a run on some of the units against a run on all of them."""

    def __init__(
        self,
        parent: nn.Module,
        inputs: Inputs,
        first: Sequence[Site],
        last: Site,
        sites: Mapping[nn.Module, Site],
    ) -> None:
        self._arguments, self._first, self._last = (parent, sites, inputs), first, last
        self._whole = rehearse(*self._arguments)

    def holds(self, pairing: Pairing, units: Span) -> bool:
        block = pairing.block
        rows = {site: indices(block.rows(i, units)) for i, site in enumerate(self._first)}
        cut = Cut(rows, pairing.attributes(units), not block.is_attention)
        return self._agrees(cut, block.cols(units).slice, block, units)

    def holds_wider(self, block: Block) -> bool:
        """Of an MLP whose hidden size is padded."""
        hidden = padded_size(block.units)
        rows = dict.fromkeys(self._first, repeating_last(block.units, hidden, block.stacked))
        features = repeating_last(block.units, hidden, 1)
        return self._agrees(Cut(rows, {}, True), features, block, Span(0, block.units))

    def _agrees(self, cut: Cut, hidden: slice | Tensor, block: Block, units: Span) -> bool:
        """`hidden` are the features of the whole run that the last layer should be given."""
        whole, part = self._whole, rehearse(*self._arguments, cut)
        if whole.failure or part.failure or len(part.calls) != len(whole.calls):
            return False
        for ours, theirs in zip(part.calls, whole.calls, strict=True):
            features = hidden if theirs.site is self._last else slice(None)
            is_alike = ours.site is theirs.site and ours.shape[:-1] == theirs.shape[:-1]
            if not (is_alike and _agree(ours.sample, theirs.sample[:, features])):
                return False
        if len(part.outputs) != len(whole.outputs):
            return False
        pairs = list(zip(part.outputs, whole.outputs, strict=True))
        if block.is_attention:
            # After its result, an attention may give its weights or its cache, head by head.
            pairs[1:] = [
                (ours, _own_heads(theirs, ours, block, units)) for ours, theirs in pairs[1:]
            ]
        return all(_agree(*pair) for pair in pairs)


def _own_heads(whole: Tensor, part: Tensor, block: Block, units: Span) -> Tensor:
    if whole.ndim != 4 or part.ndim != 4:
        return whole
    for axis in (1, 2):
        for group in (1, block.group):
            if part.shape[axis] != whole.shape[axis] == block.units // group:
                return whole.narrow(axis, units.start // group, part.shape[axis])
    return whole


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    if ours.shape != theirs.shape or not ours.is_floating_point():
        return ours.equal(theirs)
    allowed = max(2 * torch.finfo(ours.dtype).eps, 1e-5) * theirs.double().norm()
    return bool((ours.double() - theirs.double()).norm() <= allowed)
