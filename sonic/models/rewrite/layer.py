"""What a model's linear layer becomes when it is rewritten: a stand-in for an `nn.Linear`."""

from collections.abc import Container, Mapping
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import pad

from sonic.core.dtypes import NarrowType
from sonic.core.errors import SonicError, warn
from sonic.core.precision import Rounding
from sonic.distributed.agreement import Purpose, agree_on
from sonic.distributed.autograd import FeatureShards
from sonic.distributed.checksum import checksum
from sonic.distributed.collectives import broadcast
from sonic.distributed.groups import Communicator, RankGroup
from sonic.io.quantized.weight import as_given
from sonic.kernels.gemm.dead_channels import DeadColumns
from sonic.kernels.gemm.interface import is_traced, is_tracked, needs_dispatch
from sonic.kernels.mosaic.quantization import Quantization, stored_codes
from sonic.kernels.mosaic.quantized import QuantizedTensor
from sonic.models.quantized.state import SCALE_NAMES, scale_entries, weight_from
from sonic.models.rewrite.dead_channels import DeadChannels
from sonic.models.rewrite.launch import GroupState, PieceValues, StackedLinear
from sonic.models.rewrite.slices import LayerSlices, without_repeats
from sonic.nn.op import BackwardWarning
from sonic.nn.read_only import READ_ONLY, ReadOnly
from sonic.nn.shard import autocasts, usable_entries
from sonic.planner.ir.model_plan import Piece

StateEntries = Mapping[str, Tensor]
"""Whole tensors by their names in a state dict, as the layer stored them before its rewriting."""

_READING = Purpose("read", "split tensor", "state_dict or save_pretrained, or read a tensor")
_LOADING = Purpose("load", "split weight", "load_state_dict")
_NO_GRADIENTS = "A rewritten layer's weight and bias get no gradients."

_layers: WeakValueDictionary[int, "RewrittenLinear"] = WeakValueDictionary()
_numbers = count()


class QuantizedAs(NamedTuple):
    """Says how a whole weight was quantised. Its pieces may restate the scales on a finer grid."""

    quantization: Quantization
    """These scales are on the host."""
    activations: NarrowType | None
    """The type to which its checkpoint lets `x` be rounded."""
    order: Tensor | None
    """The features of `x` in the order of the weight's columns, if that is activation order."""


class RewrittenLinear(nn.Module):
    """Stands in for a linear layer. `.weight` and the state dict give read-only constants.

    It takes and gives whole tensors, except while it is joined to the rest of its group.
    """

    _bias: Tensor | None
    _like: Tensor
    _order: Tensor | None
    _live_rows: Tensor | None
    _live_cols: Tensor | None

    def __init__(
        self,
        slices: LayerSlices,
        launch: StackedLinear,
        bias: Tensor | None,
        dead_channels: DeadChannels | None,
        masks: StateEntries,
        quantized_as: QuantizedAs | None,
        device: torch.device,
    ) -> None:
        """`masks` are the host tensors that `torch.nn.utils.prune` kept for the layer, if any."""
        super().__init__()
        sharding = slices.sharding
        self.slices = slices
        self.launch = launch
        self.masks = dict(masks)
        self.quantized_as = quantized_as
        self.out_features, self.in_features = sharding.given_shape
        self.nf, self.nx = sharding.given_shape
        self.row_parallel_in: GroupState | None = None
        self.column_parallel_in: GroupState | None = None
        # These are plain values, so that one compiled graph can serve many layers.
        self._member = slices.member
        self._width = sharding.shape[1]
        self._stacked = sharding.widening.stacked if sharding.widening else 1
        self._is_taller = sharding.shape[0] > self.out_features
        self._joined_width = self._width
        self._input_shards = None
        self._output_shards = None
        if slices.rank_group is not None and slices.takes_local_features:
            self._joined_width = slices.own_pieces[0].cols.length
            self._input_shards = FeatureShards(slices.rank_group, [p.cols for p in sharding.pieces])
        if slices.rank_group is not None and slices.gives_local_features:
            heights = [piece.shape[0] for piece in sharding.pieces]
            self._output_shards = FeatureShards.of_widths(slices.rank_group, heights)
        self._hold("_bias", bias, device)
        self._hold("_like", torch.empty(0, dtype=launch.dtype, device="cpu"), device)
        self._hold("_order", slices.row_order(), device)
        self._keep(dead_channels)
        self._was_read = False
        self._backward_warning = BackwardWarning(_NO_GRADIENTS)

    @property
    def weight(self) -> Tensor:
        shape = self._stored_shape
        if torch.compiler.is_compiling():
            unpacked: Tensor = _weight(self._like, self._number, *shape)
            return unpacked
        return ReadOnly.lazy(shape, self._like, self._read_weight)

    @property
    def bias(self) -> Tensor | None:
        if self._bias is None or torch.compiler.is_compiling():
            return self._bias
        return ReadOnly.of(self._bias)

    @property
    def device(self) -> torch.device:
        return self._like.device

    @property
    def kernel(self) -> str:
        return self.launch.linear.kernel

    @property
    def rounding(self) -> Rounding | None:
        """Gives the rounding of `x` that starts at the smallest batch in any shard, if any does."""
        roundings = filter(None, (shard.rounding for shard in self.slices.sharding.layout.shards))
        return min(roundings, key=lambda one: one.least_batch, default=None)

    def forward(self, input: Tensor) -> Tensor:
        group = self.column_parallel_in
        # Going through `nn.Module.__getattr__` would cost a microsecond each time.
        launch: Any = self._modules["launch"]
        if not (is_dynamo_compiling() or torch.is_grad_enabled()) and self._is_plain:
            direct: Tensor | None = launch.direct_result(input, self._member, group)
            if direct is not None:
                return direct
        joined = group if group is not None and group.is_joined else None
        like: Any = self._buffers["_like"]
        x = self._launch_input(input)
        dtype = like.dtype
        cast_to = None
        if autocasts(input, dtype):
            cast_to = dtype
            dtype = torch.get_autocast_dtype(input.device.type)
        y: Tensor = launch.result(x, self._member, group, cast_to)
        if self._output_shards is None or joined is None:
            y = self._whole_output(y, keeps_padding=joined is not None)
        if self._dead_columns is not None:
            y = self._with_dead_columns(input, y.contiguous(), self._dead_columns)
        y = y if y.dtype == dtype else y.to(dtype)
        if self.training and y.requires_grad and not torch.compiler.is_compiling():
            self._backward_warning.watch(y)
        return y

    def gathered(self) -> tuple[Tensor | QuantizedTensor, Tensor | None]:
        """Returns all of the weight, as [out, in], and the bias, on the host.

        Every rank that shares the layer must call it. Codes keep any activation order.
        """
        slices = self.slices
        bias = None if self._bias is None else self._bias.to("cpu", copy=True)
        own = [
            weight.codes() if isinstance(weight, QuantizedTensor) else weight.to_dense()
            for weight, _ in self.launch.values(self._member)
        ]
        if self.dead_channels is not None:
            return self.dead_channels.restored(own[0]), bias
        parts = list(zip(slices.own_pieces, own, strict=True))
        if slices.rank_group is not None:
            parts = self._pieces_of_all_ranks(slices.rank_group, own[0])
        whole = slices.assembled(parts)
        if self.quantized_as is None:
            return whole, bias
        quantization = self.quantized_as.quantization
        stored = stored_codes(whole, quantization.type)
        return QuantizedTensor(stored, quantization, slices.sharding.shape, self._like.dtype), bias

    def freeze(self) -> None:
        """Notes that nobody expects its weight to get a gradient, so no backward pass warns."""
        self._backward_warning.is_due = False

    def register(self) -> None:
        """Gives it the number by which a compiled graph asks for its weight."""
        self._number = next(_numbers)
        _layers[self._number] = self

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        sharding = self.slices.sharding
        weights = f", weights={sharding.narrow}" if sharding.narrow else ""
        return f"{sizes}, bias={self._bias is not None}{weights}, split={sharding.split}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias") or name in vars(self).get("masks", ()):
            raise SonicError(READ_ONLY)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.register()

    def _launch_input(self, input: Tensor) -> Tensor:
        """Returns the features that the launch takes: padded, this rank's, or the live ones."""
        is_joined = self.row_parallel_in is not None and self.row_parallel_in.is_joined
        width = self._joined_width if is_joined else self.in_features
        if not isinstance(input, Tensor) or not input.ndim or input.shape[-1] != width:
            found = f"shape {tuple(input.shape)}" if isinstance(input, Tensor) else "no tensor"
            raise SonicError(
                f"{self.slices.name or 'the layer'} was given {found}. "
                f"Give a tensor whose last dimension is {width}."
            )
        x = input if is_joined or width == self._width else pad(input, (0, self._width - width))
        if self._input_shards is not None and not is_joined:
            return self._input_shards.take(x)
        return x if self._live_cols is None else x.index_select(-1, self._live_cols)

    def _whole_output(self, y: Tensor, *, keeps_padding: bool) -> Tensor:
        """Returns all the layer's features in their own order, from what its launch gave."""
        if self._live_rows is not None:
            rest = y.new_zeros(()) if self._bias is None else self._bias
            return rest.expand(*y.shape[:-1], self.out_features).index_copy(-1, self._live_rows, y)
        if self._output_shards is not None:
            y = self._output_shards.gather(y)
        if self._order is not None:
            y = y.index_select(-1, self._order)
        if self._is_taller and not keeps_padding:
            real = without_repeats(y, y.ndim - 1, self.out_features, self._stacked)
            return real.clone(memory_format=torch.contiguous_format)
        return y

    def _with_dead_columns(self, x: Tensor, y: Tensor, dead: DeadColumns) -> Tensor:
        is_compiling = torch.compiler.is_compiling()
        # Even a feature that is zero has a gradient, and a trace may be replayed to find it.
        if is_tracked(x) or is_traced() or (needs_dispatch(x) and not is_compiling):
            return y + dead.product(x, y.dtype)
        if is_compiling:
            _add_dead_columns(y, x, self._number)
        else:
            dead.add_if_revived(y, x, may_allocate=True)
        return y

    def _pieces_of_all_ranks(
        self, rank_group: RankGroup, own: Tensor
    ) -> list[tuple[Piece, Tensor]]:
        """Has each distinct piece broadcast by the first rank that holds it."""
        sharding = self.slices.sharding
        layout = sharding.layout
        ranks = Communicator(rank_group)
        found = []
        for piece, shard, (batch_part, _, _) in zip(
            sharding.pieces, layout.shards, layout.mesh.coordinates, strict=True
        ):
            if batch_part == 0 and all(piece.shape):
                values = own.new_empty(piece.shape, device=self.device)
                if shard.pe == rank_group.pe:
                    values.copy_(own)
                found.append((piece, broadcast(ranks, values, shard.pe).cpu()))
        return found

    def _keep(self, dead_channels: DeadChannels | None) -> None:
        self.dead_channels = dead_channels
        self._dead_columns = None
        rows = None
        cols = self.quantized_as.order if self.quantized_as else None
        if dead_channels is not None:
            rows, cols = dead_channels.rows, dead_channels.cols
            if dead_channels.lost.any():
                dead = dead_channels.dead_inputs.nonzero()[:, 0]
                self._dead_columns = DeadColumns(self.slices.name, dead, dead_channels.lost)
        self._hold("_live_rows", rows, self.device)
        self._hold("_live_cols", cols, self.device)
        steps = rows, cols, self._dead_columns, self._order, self._input_shards, self._output_shards
        is_padded = self._is_taller or self._width != self.in_features
        self._is_plain = not is_padded and all(step is None for step in steps)
        """Whether its launch takes its input and gives its result as they are."""

    def _hold(self, name: str, tensor: Tensor | None, device: torch.device) -> None:
        """Keeps a tensor as a buffer, and None as a plain attribute, which is faster to read."""
        held = self._buffers.get(name)
        if held is not None and tensor is not None and held.shape == tensor.shape:
            # A CUDA graph may have its address. Any buffer may be written in inference mode.
            with torch.inference_mode():
                held.copy_(tensor)
            return
        self._buffers.pop(name, None)
        vars(self).pop(name, None)
        if tensor is None:
            vars(self)[name] = None
        else:
            self.register_buffer(name, tensor.to(device, copy=True), persistent=False)

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        return (self.out_features, self.in_features)[:: -1 if self.slices.transposed else 1]

    def _stored_weight(self) -> Tensor:
        if self.slices.rank_group is not None:
            agree_to_read(self.slices.rank_group, self.slices.name)
        weight = self.gathered()[0]
        if isinstance(weight, QuantizedTensor):
            assert self.quantized_as is not None
            weight = as_given(weight.dequantize(), self.quantized_as.order)
        return weight.T.contiguous() if self.slices.transposed else weight

    def _read_weight(self) -> Tensor:
        if not self._was_read:
            self._was_read = True
            warn(
                f"The weight of {self.slices.name or 'a rewritten layer'} is unpacked each time it "
                "is read, which is slow. If the model reads it, give example_inputs= or name that "
                "layer in exclude=."
            )
        return self._stored_weight().to(self._like.device)

    def _entry_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each of its entries in a state dict."""
        plain = {"weight": self._stored_shape}
        plain |= {} if self._bias is None else {"bias": (self.out_features,)}
        unmasked = {k: shape for k, shape in plain.items() if f"{k}_mask" not in self.masks}
        others = self.masks | self._scale_entries()
        return unmasked | {name: tuple(tensor.shape) for name, tensor in others.items()}

    def _scale_entries(self) -> dict[str, Tensor]:
        own = self.quantized_as
        return {} if own is None else scale_entries(own.quantization, own.order)

    def _entry(self, name: str) -> Tensor:
        if name == "weight":
            return self._stored_weight()
        if name in SCALE_NAMES:
            return self._scale_entries()[name].clone()
        stored = self._bias if name == "bias" else self.masks[name]
        assert stored is not None
        return stored.to("cpu", self._like.dtype, copy=True)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name in self._entry_shapes():
            state[prefix + name] = ReadOnly.of(self._entry(name))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state, prefix, *others)
        shapes = self._entry_shapes()
        given = usable_entries(_given_entries(shapes, state, prefix), shapes, prefix, *others[2:])
        if not given:
            return
        if self.slices.rank_group is not None:
            agree_to_load(self.slices.rank_group, self.slices.name, checksum(*given.values()))
        entries = {name: given[name] if name in given else self._entry(name) for name in shapes}
        self._reload(entries)

    def _reload(self, given: StateEntries) -> None:
        slices = self.slices
        dtype = self._like.dtype
        entries = {name: tensor.to("cpu", dtype, copy=True) for name, tensor in given.items()}
        weight = masked(entries, "weight")
        bias = masked(entries, "bias")
        assert weight is not None
        weight = weight.T if slices.transposed else weight
        dead = None if self.dead_channels is None else self.dead_channels.for_values(weight)
        if self.quantized_as is not None:
            own = self.quantized_as.quantization
            uncast = given["weight"].T if slices.transposed else given["weight"]
            found, order = weight_from(uncast, given, own, dtype, slices.name or "the model")
            values = list(map(PieceValues, slices.own_weights(found), slices.own_biases(bias)))
            self.quantized_as = QuantizedAs(
                found.quantization, self.quantized_as.activations, order
            )
        elif dead is None:
            values = list(map(PieceValues, slices.own_weights(weight), slices.own_biases(bias)))
        else:
            values = [PieceValues(dead.kept(weight), dead.kept_bias(bias))]
        self.launch.reload(self._member, values)
        if bias is not None and self._bias is not None:
            self._bias.copy_(bias)
        self.masks = {name: entries[name] for name in self.masks}
        if dead is None or self._dead_columns is None:
            self._keep(dead)
        else:
            self.dead_channels = dead
            self._dead_columns.reload(dead.lost)


def agree_to_read(rank_group: RankGroup, name: str) -> None:
    """Raises unless every rank is about to gather this tensor, where a collective would hang."""
    agree_on(rank_group, _READING, "the tensor that they read", name)


def agree_to_load(rank_group: RankGroup, name: str, digest: str) -> None:
    """Raises unless every rank is about to load values of this checksum into the layer."""
    agree_on(rank_group, _LOADING, f"the values that they load into {name or 'the model'}", digest)


def masked(entries: StateEntries, name: str) -> Tensor | None:
    """Returns the "weight" or the "bias" among a layer's entries, with any pruning mask applied."""
    original = entries.get(f"{name}_orig")
    if original is None:
        return entries.get(name)
    return original * entries[f"{name}_mask"].to(original.dtype)


def _given_entries(names: Container[str], state: StateEntries, prefix: str) -> dict[str, Tensor]:
    """Returns the entries of `state` for a layer that stores tensors of these `names`.

    A masked tensor may be given for a plain one, and the reverse.
    """
    given = {k.removeprefix(prefix): v.detach() for k, v in state.items() if k.startswith(prefix)}
    for name in ("weight", "bias"):
        original, mask = f"{name}_orig", f"{name}_mask"
        if name in names and name not in given and given.keys() >= {original, mask}:
            given[name] = given.pop(original) * given.pop(mask)
        elif original in names and original not in given and name in given:
            given[original] = given.pop(name)
            given[mask] = torch.ones_like(given[original])
    return given


@torch.library.custom_op("sonic::weight", mutates_args=())
def _weight(like: Tensor, number: int, rows: int, cols: int) -> Tensor:
    """Unpacks a layer's weight. A compiler drops it where only a shape or dtype is asked for."""
    return _layers[number]._read_weight()


_weight.register_fake(lambda like, number, rows, cols: like.new_empty(rows, cols))


@torch.library.custom_op("sonic::add_dead_columns", mutates_args=("y",))
def _add_dead_columns(y: Tensor, x: Tensor, number: int) -> None:
    dead = _layers[number]._dead_columns
    if dead is not None:
        # A compiled CUDA graph owns all that is allocated in its calls.
        dead.add_if_revived(y, x, may_allocate=False)
