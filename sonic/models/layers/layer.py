"""What a linear layer becomes when it is rewritten."""

from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from sonic.core.errors import SonicError, warn
from sonic.kernels.kernel import is_tracked
from sonic.models.layers.enclosure import Seal
from sonic.models.layers.form import Form, cut, without_repeats
from sonic.models.layers.frozen import READ_ONLY, Frozen
from sonic.models.layers.launch import Launch, Part, autocasts
from sonic.models.layers.shedding import Dormant, Shed
from sonic.models.layers.state import changed_state, save_state
from sonic.planner.models.ways import Split

_layers: WeakValueDictionary[int, "RewrittenLinear"] = WeakValueDictionary()
_numbers = count()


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
        way = form.way
        self.out_features, self.in_features = way.given_shape
        self._width = way.shape[1]
        if form.is_local and way.split is Split.ROWS:
            self.out_features = form.shape[0]
        elif form.is_local:
            self.in_features = self._width = form.shape[1]
        self._stacked = way.widening.stacked if way.widening else 1
        self.seal: Seal | None = None
        """That of its MLP, if its result is widened and must seem not to be."""
        self.nf, self.nx = self.out_features, self.in_features
        # Plain values, so that one compiled graph can serve many layers.
        self._split, self._member, self._peers = way.split.value, form.member, form.peers
        self._gathers = form.peers is not None and way.split is Split.ROWS and not way.paired
        self._gives_view = form.gives_view
        self._heights = [sum(span.length for span in piece.rows) for piece in way.pieces]
        held = {"_bias": bias, "_like": torch.empty(0, dtype=launch.dtype), "_order": form.order()}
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
    def device(self) -> torch.device:
        return self._like.device

    @property
    def kernel(self) -> str:
        return self.launch.kernel

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor) or input.shape[-1:] != (self._width,):
            input = self._widened(input)
        x = input if self._live_cols is None else input.index_select(-1, self._live_cols)
        as_view = self._gives_view and not self._forward_hooks
        y = self._joined(self.launch.results(x, self._member, as_view=as_view))
        if self.seal is not None and not self.seal.is_closed:
            y = without_repeats(y, y.ndim - 1, self.out_features, self._stacked).contiguous()
        if self._dormant is not None:
            y = self._with_revived(input, y, self._dormant)
        dtype = self._like.dtype
        if autocasts(input, dtype):
            dtype = torch.get_autocast_dtype(input.device.type)
        y = y if y.dtype == dtype else y.to(dtype)
        if self.training and y.requires_grad and not torch.compiler.is_compiling():
            y.register_hook(lambda _: warn("A rewritten layer's weight and bias get no gradients."))
        return y

    def unpacked(self) -> Tensor:
        """This process's part of the weight: [out, in], on the host."""
        parts = [part.weight.to_dense() for part in self.launch.parts(self._member)]
        if self.shed is not None:
            return self.shed.restored(parts[0])
        return parts[0].clone() if self.form.peers else self.form.assembled(parts)

    def gathered(self) -> tuple[Tensor, Tensor | None]:
        """All of the weight and bias. Every rank that shares the layer must call it."""
        form, weight, bias = self.form, self.unpacked(), self._bias
        if (peers := form.peers) is None:
            return weight, bias

        def whole(own: Tensor) -> Tensor:
            parts = [self._like.new_empty(piece.shape[: own.ndim]) for piece in form.way.pieces]
            parts[peers.index].copy_(own)
            return form.assembled([peers.broadcast(one, n).cpu() for n, one in enumerate(parts)])

        return whole(weight), None if bias is None else whole(bias)

    def _reload(self, weight: Tensor, bias: Tensor | None) -> None:
        """From what this process holds. No input is taken to be dead any more."""
        form, weights = self.form, [weight]
        if form.peers is None:
            wide = form.widened(weight)
            weights = [cut(wide, piece) for piece in form.pieces]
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

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias"):
            raise SonicError(READ_ONLY)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.enrol()

    def _widened(self, input: Tensor) -> Tensor:
        """For an input that the layer before has not padded."""
        if isinstance(input, Tensor) and input.shape[-1:] == (self.in_features,):
            return pad(input, (0, self._width - self.in_features))
        found = f"shape {tuple(input.shape)}" if isinstance(input, Tensor) else "no tensor"
        raise SonicError(
            f"{self.form.name or 'the layer'} was given {found}. "
            f"Give a tensor whose last dimension is {self.in_features}."
        )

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

    def _with_revived(self, x: Tensor, y: Tensor, dormant: Dormant) -> Tensor:
        if is_tracked(x):
            # Even a feature that is zero has a gradient.
            return y + dormant.product(x, y.dtype)
        if torch.compiler.is_compiling():
            _add_revived(y, x, self._number)
        else:
            dormant.add_if_revived(y, x)
        return y

    def _keep(self, shed: Shed | None) -> None:
        self.shed = shed
        self._dormant = Dormant(self.form.name, shed) if shed and shed.lost.any() else None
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

    def _held(self) -> dict[str, Tensor]:
        return {"weight": self.unpacked()} | ({} if self._bias is None else {"bias": self._bias})

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        save_state(self.form, self._held(), state, prefix)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state, prefix, *others)
        held = self._held()
        if changed := changed_state(self.form, held, state, prefix, *others[2:]):
            self._reload(**{"bias": None, **held, **changed})  # type: ignore[arg-type]


@torch.library.custom_op("sonic::weight", mutates_args=())
def _weight(like: Tensor, number: int, rows: int, cols: int) -> Tensor:
    """A compiler drops it where only the weight's shape or dtype is asked for."""
    return _layers[number]._read_weight()


_weight.register_fake(lambda like, number, rows, cols: like.new_empty(rows, cols))


@torch.library.custom_op("sonic::add_revived", mutates_args=("y",))
def _add_revived(y: Tensor, x: Tensor, number: int) -> None:
    if (dormant := _layers[number]._dormant) is not None:
        dormant.add_if_revived(y, x)
