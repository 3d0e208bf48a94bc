"""`sonic.save`: stores a model with its packed layers packed, whole even if ranks share it."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from sonic.core.cost import Storage
from sonic.core.errors import SonicError
from sonic.kernels.mosaic import Mosaic, collect, with_census
from sonic.models.findings import inspect_layer
from sonic.models.layers.layer import RewrittenLinear, assembled
from sonic.models.sites import Site, find_sites, unwrapped
from sonic.models.stored.loading import slots
from sonic.models.stored.saved_file import SavedLayer, write_saved
from sonic.models.trials.pairing import indices
from sonic.planner.models.ways import Split
from sonic.runtime.agreement import Occasion, together
from sonic.runtime.distributed import GroupLike, team_of

_SAVING = Occasion("save", "model", "sonic.save")
_Layers = Iterator[tuple[SavedLayer, Mosaic | Tensor]]


def save(
    model: nn.Module, path: str | os.PathLike[str], *, group: "GroupLike | None" = None
) -> None:
    """Writes a folder that `sonic.optimize(..., checkpoint=path)` reopens, on any machine.

    Among ranks, every rank of `group`, or of the job, must call this, and the first one writes.
    """
    root, team = unwrapped(model), team_of(group)
    rewritten = {n: m for n, m in root.named_modules() if isinstance(m, RewrittenLinear)}
    # Meeting first tells a rank that came alone why it waits, before any collective can hang.
    with together(team, _SAVING):
        if not isinstance(path, str | os.PathLike):
            raise SonicError(f"{path!r} is not a path. Give the folder to save the model in.")
        if any(tensor.is_meta for tensor in slots(root)):
            raise SonicError("the model is on the meta device and has no values. Load it first.")
    biases: dict[str, Tensor] = {}
    wholes = ((name, layer, _whole(name, layer, biases)) for name, layer in rewritten.items())
    with together(team, _SAVING):
        try:
            if team is None or team.pe == 0:
                _write(root, Path(path).expanduser(), wholes, biases)
        finally:
            # The other ranks wait in these collectives, even if the writing has failed.
            for _ in wholes if any(one.form.peers for one in rewritten.values()) else ():
                pass


def _write(
    model: nn.Module,
    path: Path,
    wholes: Iterator[tuple[str, RewrittenLinear, Tensor]],
    biases: dict[str, Tensor],
) -> None:
    sites = find_sites(model)[0]
    inner = {
        m for one in model.modules() if isinstance(one, RewrittenLinear) for m in one.modules()
    }
    places = {t: own for t, own in slots(model).items() if own[0][1] not in inner}
    aliases = {key: own[0][0] for own in places.values() for key, _, _ in own[1:]}

    def layers() -> _Layers:
        yield from (_packed(*whole) for whole in wholes)
        yield from (_plain(site) for site in sites)

    def tensors() -> Iterator[tuple[str, Tensor]]:
        yield from ((own[0][0], tensor) for tensor, own in places.items())
        yield from biases.items()

    describe = getattr(getattr(model, "config", None), "to_json_string", None)
    write_saved(path, layers(), tensors(), aliases, describe() if callable(describe) else None)


def _plain(site: Site) -> tuple[SavedLayer, Tensor]:
    """Its weight is written with the model's other tensors."""
    weight, none = site.weight(), torch.zeros(site.shape[1], dtype=torch.bool)
    return SavedLayer(site.name, site.transposed, inspect_layer(weight), none), weight[:0]


def _packed(
    name: str, layer: RewrittenLinear, weight: Tensor
) -> tuple[SavedLayer, Mosaic | Tensor]:
    weight = weight.to(layer._like.device)
    findings, none = inspect_layer(weight), torch.zeros(weight.shape[1], dtype=torch.bool)
    saved = SavedLayer(name, layer.form.transposed, findings, none)
    saved = saved if layer.shed is None else replace(saved, dead_inputs=layer.shed.dead_inputs)
    if layer.form.way.storage is Storage.DENSE:
        return saved, weight
    return saved, collect(with_census(weight, findings.census), weight.device)


def _whole(name: str, layer: RewrittenLinear, biases: dict[str, Tensor]) -> Tensor:
    """All of the weight. All of the bias is added to `biases`."""
    form, weight, bias = layer.form, layer.unpacked(), layer._bias
    if (peers := form.peers) is not None:

        def of_peer(index: int, own: Tensor) -> Tensor:
            shape = form.way.pieces[index].shape[: own.ndim]
            held = own.to(layer._like) if index == peers.index else layer._like.new_empty(shape)
            return peers.broadcast(held.contiguous(), index).cpu()

        weight = assembled(form.way, [of_peer(index, weight) for index in range(peers.count)])
        if bias is not None and form.way.split is Split.ROWS:
            parts = [of_peer(index, bias) for index in range(peers.count)]
            rows = indices([span for piece in form.way.pieces for span in piece.rows])
            bias = parts[0].new_zeros(len(weight)).index_copy_(0, rows, torch.cat(parts))
    if bias is not None:
        biases[f"{name}.bias" if name else "bias"] = bias
    return weight
