"""Runs a copy of a model with made-up results for its linear layers, and records their calls.

It needs no weights, so it serves a model on the meta device, and costs little for a large one.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from sonic.models.layers.frozen import Frozen
from sonic.models.sites import Site
from sonic.models.trials.guard import Guard, OnlyPointwise
from sonic.models.trials.understudy import (
    Double,
    Inputs,
    cause,
    device_of,
    in_isolation,
    tensors_in,
    understudy,
)

_TOKENS = 13
"""How many rows of a result differ, and how many of an input are kept."""

Attributes = Mapping[tuple[nn.Module, str], int]


class Cut(NamedTuple):
    """Some layers give only some `rows` of their results, with `attributes` set to match."""

    rows: Mapping[Site, Tensor]
    attributes: Attributes
    is_pointwise: bool
    """Whether those results must meet nothing but pointwise operators before the next layer."""


@dataclass(frozen=True, eq=False)
class Call:
    site: Site
    shape: tuple[int, ...]
    sample: Tensor
    repeats_input: bool
    """Whether it was given the very tensor of the call before, unchanged."""


@dataclass
class Rehearsal:
    root: nn.Module
    strided: bool
    """Whether layers gave their results as parts of wider tensors."""
    calls: list[Call] = field(default_factory=list)
    read: set[Site] = field(default_factory=set)
    """The layers whose weights were used without calling them."""
    inputs: dict[nn.Module, list[Inputs]] = field(default_factory=dict)
    """What each module that holds others was called with."""
    outputs: list[Tensor] = field(default_factory=list)
    """What it returned, and then any tensors that it left on its modules."""
    failure: str | None = None
    latest: tuple[Tensor, int] | None = None


def rehearse(
    root: nn.Module,
    sites: Mapping[nn.Module, Site],
    inputs: Inputs,
    cut: Cut | None = None,
    *,
    strided: bool = False,
) -> Rehearsal:
    record, device = Rehearsal(root, strided), device_of(root)
    own = [sites[module] for module in root.modules() if module in sites]
    pointwise = OnlyPointwise() if cut and cut.is_pointwise else None
    with in_isolation(), ExitStack() as guards:
        doubles = {
            site.module: _Recorder(
                site, seed, record, device, cut.rows.get(site) if cut else None, pointwise
            )
            for seed, site in enumerate(own)
        }
        copies = understudy(root, doubles, hooks=False)
        for (module, name), value in cut.attributes.items() if cut else ():
            setattr(copies[module], name, value)
        clones = {
            one: clone for one, clone in copies.items() if one not in doubles and clone is not one
        }
        for module, clone in clones.items():
            if module._modules:
                clone.register_forward_pre_hook(partial(_note, record, module), with_kwargs=True)
        given, before = inputs.on(device), set(_left_on(clones.values()))
        if cut is not None:
            guards.enter_context(Guard())
        if pointwise is not None:
            guards.enter_context(pointwise)
        try:
            record.outputs = list(tensors_in(given.through(copies[root])))
        except Exception as error:  # noqa: BLE001, as a model may raise anything on such inputs.
            record.failure = cause(error)
    record.outputs += [tensor for tensor in _left_on(clones.values()) if tensor not in before]
    record.latest = None
    return record


def _left_on(modules: Iterable[nn.Module]) -> Iterator[Tensor]:
    return tensors_in([vars(module) for module in modules])


def rehearsals(root: nn.Module, sites: Sequence[Site], given: Inputs | None) -> Iterator[Rehearsal]:
    """Of the whole model if inputs can be found for it, or else of its largest parts that run."""
    by_module = {site.module: site for site in sites}
    waiting, seen = [root], set()
    while waiting:
        module = waiting.pop()
        own = [by_module[inner] for inner in module.modules() if inner in by_module]
        if module in seen or len(own) < 2:
            continue
        seen.add(module)
        tried = [given] if given and module is root else _guesses(module, own[0])
        records = (rehearse(module, by_module, one.without_cache(module)) for one in tried)
        if found := next((record for record in records if record.failure is None), None):
            yield found
        else:
            waiting += reversed(list(module.children()))


def _guesses(module: nn.Module, first: Site) -> Iterator[Inputs]:
    if type(module).forward is nn.Module.forward:
        return
    ids = torch.arange(6, device="cpu").view(2, 3) % 2
    if getattr(module, "main_input_name", None) == "input_ids":
        decodes = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
        yield Inputs(kwargs={"input_ids": ids} | ({"decoder_input_ids": ids} if decodes else {}))
    if any(isinstance(inner, nn.Embedding) for inner in module.modules()):
        yield Inputs((ids,))
    for lengths in ((2, 3), (2,)):
        yield Inputs((_made_up(0, (*lengths, first.shape[1])).to(first.stored.dtype),))


def _note(record: Rehearsal, module: nn.Module, _: nn.Module, args: Any, kwargs: Any) -> None:
    record.inputs.setdefault(module, []).append(Inputs(args, dict(kwargs)))


def _made_up(seed: int, shape: Sequence[int]) -> Tensor:
    """Its mean and spread grow along the features, so no part has the statistics of the whole."""
    ramp = torch.linspace(0.1, 1.5, shape[-1], device="cpu", dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(*shape, generator=generator, device="cpu", dtype=torch.float32)
    return (noise + 0.5) * ramp


class _Recorder(Double):
    """Notes its calls and any use of its weight, and makes up its results."""

    def __init__(
        self,
        site: Site,
        seed: int,
        record: Rehearsal,
        device: torch.device,
        rows: Tensor | None,
        pointwise: OnlyPointwise | None,
    ) -> None:
        zero = torch.zeros((), dtype=site.stored.dtype, device=device)
        super().__init__(site, zero)
        self._site, self._seed, self._record, self._rows = site, seed, record, rows
        self._pointwise, self._zero = pointwise, zero

    @property
    def weight(self) -> Tensor:
        return Frozen.of(self._site.stored.shape, self._zero, self._read)

    def forward(self, input: Tensor) -> Tensor:
        record, flat = self._record, input.reshape(-1, input.shape[-1])
        last, version = record.latest or (None, None)
        repeats = input is last and input._version == version
        record.calls.append(Call(self._site, tuple(input.shape), flat[:_TOKENS].clone(), repeats))
        record.latest = input, input._version
        table = _made_up(self._seed, (_TOKENS, self.out_features))
        table = (table if self._rows is None else table[:, self._rows]).to(input)
        tokens = torch.arange(len(flat), device=input.device) % _TOKENS
        result = table[tokens].view(*input.shape[:-1], table.shape[1])
        if record.strided:
            result = pad(result, (0, 8))[..., :-8]
        if self._pointwise is not None and self._rows is not None:
            self._pointwise.follow(result)
        return result

    def _read(self) -> Tensor:
        self._record.read.add(self._site)
        return self._zero.expand(self._site.stored.shape)
