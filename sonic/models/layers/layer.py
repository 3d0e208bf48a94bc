"""What a linear layer becomes when it is rewritten."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from sonic.core.errors import SonicError, warn
from sonic.models.layers.frozen import Frozen
from sonic.models.layers.launch import Launch, Part, autocasts
from sonic.models.layers.peers import Peers
from sonic.models.layers.shedding import Shed
from sonic.models.trials.pairing import indices
from sonic.planner.models.ways import Piece, Split, Way

_layers: WeakValueDictionary[int, "RewrittenLinear"] = WeakValueDictionary()
_numbers = count()


@dataclass(frozen=True)
class Form:
    """How the layer was stored before, and how it runs now."""

    name: str
    transposed: bool
    masked: tuple[str, ...]
    way: Way
    member: int
    """Its place among the layers of its launch."""
    peers: Peers | None
    """If ranks share its pieces. Otherwise this process has them all."""

    @property
    def pieces(self) -> Sequence[Piece]:
        return self.way.pieces if self.peers is None else [self.way.pieces[self.peers.index]]

    @property
    def shape(self) -> tuple[int, int]:
        """Of what this process holds."""
        return self.way.shape if self.peers is None else self.pieces[0].shape

    def biases(self, bias: Tensor | None) -> list[Tensor | None]:
        """For each of `pieces`, from what this process holds. A sum gets it only once."""
        if bias is not None and self.way.split is Split.ROWS and self.peers is None:
            return [bias[indices(piece.rows).to(bias.device)] for piece in self.pieces]
        return [bias if piece.cols.start == 0 else None for piece in self.pieces]


class RewrittenLinear(nn.Module):
    """Its weight and bias are constants. `.weight` and the state dict unpack them."""

    _bias: Tensor | None
    _like: Tensor
    _order: Tensor | None
    _live_rows: Tensor | None
    _live_cols: Tensor | None

    def __init__(
        self,
        form: Form,
        launch: Launch,
        bias: Tensor | None,
        shed: Shed | None,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.form, self.launch = form, launch
        way, is_local = form.way, form.way.paired and form.peers is not None
        self.out_features, self.in_features = form.shape if is_local else way.shape
        self.nf, self.nx = self.out_features, self.in_features
        # Plain values, so that one compiled graph can serve many layers.
        self._split, self._member, self._peers = way.split.value, form.member, form.peers
        self._gathers = form.peers is not None and way.split is Split.ROWS and not way.paired
        self._heights = [sum(span.length for span in piece.rows) for piece in way.pieces]
        held = {"_bias": bias, "_like": torch.empty(0, dtype=launch.dtype), "_order": _order(form)}
        for name, tensor in held.items():
            copied = None if tensor is None else tensor.to(device, copy=True)
            self.register_buffer(name, copied, persistent=False)
        self._keep(shed)
        self._was_read = False

    @property
    def weight(self) -> Tensor:
        shape = self.form.shape[:: -1 if self.form.transposed else 1]
        if torch.compiler.is_compiling():
            unpacked: Tensor = _weight(self._like, self._number, *shape)
            return unpacked
        return Frozen.of(shape, self._like, self._read_weight)

    @property
    def bias(self) -> Tensor | None:
        if self._bias is None or torch.compiler.is_compiling():
            return self._bias
        return Frozen.of(self._bias.shape, self._bias, self._bias.clone)

    @property
    def kernel(self) -> str:
        return self.launch.kernel

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor) or input.shape[-1:] != (self.in_features,):
            found = f"shape {tuple(input.shape)}" if isinstance(input, Tensor) else "no tensor"
            raise SonicError(
                f"{self.form.name or 'the layer'} was given {found}. "
                f"Give a tensor whose last dimension is {self.in_features}."
            )
        x = input if self._live_cols is None else input.index_select(-1, self._live_cols)
        y = self._joined(self.launch.results(x, self._member))
        dtype = self._like.dtype
        if autocasts(input, dtype):
            dtype = torch.get_autocast_dtype(input.device.type)
        y = y if y.dtype == dtype else y.to(dtype)
        if self.training and y.requires_grad and not torch.compiler.is_compiling():
            y.register_hook(lambda _: warn("A rewritten layer's weight and bias get no gradients."))
        return y

    def unpacked(self) -> Tensor:
        """This process's part of the weight: [out, in], on the host."""
        parts = [piece[self._member].weight.to_dense() for piece in self.launch.parts()]
        if len(parts) == 1:
            return parts[0].clone() if self.shed is None else self.shed.restored(parts[0])
        return assembled(self.form.way, parts)

    def reload(self, weight: Tensor, bias: Tensor | None) -> None:
        """From what this process holds. No input is taken to be dead any more."""
        form, weights = self.form, [weight]
        if form.peers is None and len(form.pieces) > 1:
            weights = [cut(weight, piece) for piece in form.pieces]
        self.launch.reload(self._member, list(map(Part, weights, form.biases(bias))))
        self._bias = None if bias is None else bias.to(self._like, copy=True)
        self._keep(None)

    def enrol(self) -> None:
        """Gives it the number by which a compiled graph asks for its weight."""
        self._number = next(_numbers)
        _layers[self._number] = self

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self._bias is not None}, split={self._split}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.enrol()

    def _joined(self, parts: list[Tensor]) -> Tensor:
        y, peers = parts[0], self._peers
        if self._split == Split.COLS.value:
            return sum(parts[1:], y) if peers is None else peers.summed(y)
        if self._live_rows is not None:
            rest = y.new_zeros(()) if self._bias is None else self._bias
            return rest.expand(*y.shape[:-1], self.out_features).index_copy(-1, self._live_rows, y)
        if peers is not None and self._gathers:
            slots = peers.gathered(pad(y, (0, max(self._heights) - y.shape[-1])))
            parts = [slots[index, ..., :height] for index, height in enumerate(self._heights)]
        y = y if len(parts) == 1 else torch.cat(parts, -1)
        return y if self._order is None else y.index_select(-1, self._order)

    def _keep(self, shed: Shed | None) -> None:
        self.shed = shed
        rows, cols = (None, None) if shed is None else (shed.rows, shed.cols)
        for name, live in (("_live_rows", rows), ("_live_cols", cols)):
            moved = None if live is None else live.to(self._like.device)
            self.register_buffer(name, moved, persistent=False)

    def _read_weight(self) -> Tensor:
        if not self._was_read:
            self._was_read = True
            warn(
                f"The weight of {self.form.name or 'a rewritten layer'} is unpacked each time it "
                "is read, which is slow. If the model reads it, name that layer in exclude=."
            )
        weight = self.unpacked().to(self._like.device)
        return weight.T.contiguous() if self.form.transposed else weight

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        from sonic.models.layers.state import save_state

        save_state(self, state, prefix)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        from sonic.models.layers.state import load_state

        for hook in self._load_state_dict_pre_hooks.values():
            hook(state, prefix, *others)
        load_state(self, state, prefix, *others[2:])


def cut(weight: Tensor, piece: Piece) -> Tensor:
    return torch.cat([weight[rows.slice, piece.cols.slice] for rows in piece.rows])


def assembled(way: Way, parts: Sequence[Tensor]) -> Tensor:
    whole = parts[0].new_zeros(way.shape)
    for piece, part in zip(way.pieces, parts, strict=True):
        whole[indices(piece.rows), piece.cols.slice] = part
    return whole


def _order(form: Form) -> Tensor | None:
    """Where each row lies among the pieces' results, if these interleave or repeat."""
    if form.way.split is not Split.ROWS or form.peers is not None:
        return None
    rows = indices([span for piece in form.pieces for span in piece.rows])
    order = rows.new_empty(form.way.shape[0]).scatter_(0, rows, torch.arange(len(rows)))
    return None if rows.equal(torch.arange(form.way.shape[0])) else order


@torch.library.custom_op("sonic::weight", mutates_args=())
def _weight(like: Tensor, number: int, rows: int, cols: int) -> Tensor:
    """A compiler drops it where only the weight's shape or dtype is asked for."""
    return _layers[number]._read_weight()


_weight.register_fake(lambda like, number, rows, cols: like.new_empty(rows, cols))
