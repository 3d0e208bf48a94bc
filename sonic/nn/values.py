"""A layer's values apart from its pattern: updating them, and multiplying by those of one call."""

import contextlib
import copy
import threading
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from sonic.core.census import Ints
from sonic.core.errors import SonicError, warn
from sonic.distributed.collectives import as_rows
from sonic.kernels.gemm.interface import is_traced, is_tracked, needs_dispatch
from sonic.kernels.jit.cuda import prepared
from sonic.nn.arrays import as_tensor
from sonic.nn.bilinear import contract
from sonic.nn.dtensors import is_dtensor
from sonic.nn.op import Mode
from sonic.nn.shard import autocasts
from sonic.nn.value_index import ValueIndex
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.usage import Data

if TYPE_CHECKING:
    from sonic.nn.layers import Layer


T = TypeVar("T")
_TRACING_MODES = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE


class ValueTables:
    """Caches a layer's `ValueIndex` and its scratch copy. A copy of the layer makes its own."""

    def __init__(self, listed: Ints | None = None) -> None:
        self.listed = listed
        """The row-major index of each entry of the weight's CSR, if its columns were unsorted."""
        self._index: ValueIndex | None = None
        self._scratch: tuple[Layer, Tensor | None] | None = None
        self._made_for: object = None
        self._captured: set[object] = set()
        self._lock = threading.RLock()
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueTables, (self.listed,)

    def forget(self) -> None:
        """Drops the tables, after a load that may have changed the pattern or the bias."""
        if (
            self._scratch in self._captured
            and (bias := self._scratch and self._scratch[1]) is not None
        ):
            bias.fill_(torch.nan)
            warn(
                "A Sonic layer was loaded or moved after a CUDA graph captured a product with "
                "values and its bias, so that graph now gives NaN. Capture it again."
            )
        self._index = self._scratch = None

    def index(self, layer: "Layer") -> ValueIndex:
        """Returns the places of the layer's shards among its values."""
        with self._lock:
            if self._made_for != self._state(layer):
                self.forget()
            if self._index is None:
                own = layer.layout, layer.rank_group, layer.local_shards(), layer.device
                with _apart_from_the_call():
                    self._index = prepared(layer.device, lambda: ValueIndex(*own, self.listed))
                self._made_for = self._state(layer)
            return self._kept_if_captured(self._index, layer.device)

    def scratch(self, layer: "Layer") -> tuple["Layer", Tensor | None]:
        """Returns a copy of the layer whose values any call may overwrite, and its bias apart."""
        with self._lock:
            index = self.index(layer)
            if self._scratch is None:
                with _apart_from_the_call():
                    self._scratch = prepared(layer.device, lambda: _scratch_of(layer, index))
            return self._kept_if_captured(self._scratch, layer.device)

    @contextlib.contextmanager
    def exclusive(self, index: ValueIndex) -> Iterator[None]:
        """Keeps other threads and streams from a scratch layer, between a write and its product."""
        with self._lock:
            for device in {one.shard.device for one in index.held}:
                if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
                    stream = torch.cuda.current_stream(device)
                    if (last := self._streams.get(device, stream)) != stream:
                        stream.wait_stream(last)
                    self._streams[device] = stream
            yield

    def _state(self, layer: "Layer") -> object:
        held = () if self._index is None else self._index.held
        return layer.torch_dtype, layer.device, [one.shard.reloads for one in held]

    def _kept_if_captured(self, tables: T, device: torch.device) -> T:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            self._captured.add(tables)
        return tables


def write(layer: "Layer", given: object) -> None:
    """Gives a layer's shards new values, in place."""
    check_takes_values(layer, "update_values")
    index = layer.value_tables.index(layer)
    values = checked_update(layer, given, index.count).contiguous()
    for one in index.held:
        one.shard.update_values(one.of(values))


def checked_update(layer: "Layer", given: object, count: int | None) -> Tensor:
    """Returns what `update_values` was given, as a plain tensor on the layer's device."""
    if torch._C._are_functorch_transforms_active():
        raise SonicError(
            "update_values changes the layer, which vmap and torch.func cannot follow. "
            "Use layer.matmul(X, values=values)."
        )
    if isinstance(given, np.ndarray) and given.dtype.char not in "efd":
        raise SonicError(
            f"the values are {given.dtype}, and the weight is {layer.torch_dtype}. "
            "Cast them to the weight's type."
        )
    values = as_tensor(given, layer.device) if isinstance(given, np.ndarray) else given
    return _checked(layer, values, count).detach().resolve_neg().to(layer.device)


def check_takes_values(layer: "Layer", taker: str) -> None:
    """Raises if `taker` cannot be done with this layer, or in this call."""
    layer.check_is_matrix()
    check_is_plain(layer.layout, taker)
    if is_traced() and (
        torch._C._is_tracing() or any(map(torch._C._get_dispatch_mode, _TRACING_MODES))
    ):
        raise SonicError(
            f"{taker} cannot be traced or exported. Use torch.compile, or trace a layer that has "
            "been given these values with update_values and is not trainable."
        )


def check_is_plain(layout: Layout, taker: str) -> None:
    """Raises if the weight is quantised. `taker` names the feature that needs plain values."""
    if narrow := layout.operator.narrow:
        raise SonicError(
            f"{taker} needs plain values, and the weight is quantised to {narrow.type}. "
            "Plan and build for weight.dequantize()."
        )


def multiply(
    scratch: "Layer", bias: Tensor | None, given: object, x: Tensor, mode: Mode
) -> Tensor | None:
    """Multiplies by these values, which it writes into `scratch` before each product.

    `bias` has the features of `y` that this process gets.
    """
    index = scratch.value_tables.index(scratch)
    dtype = scratch.torch_dtype
    if isinstance(given, Tensor) and autocasts(given, dtype):
        given = given.to(dtype)
    values = _checked(scratch, given, index.count)
    if values.device != x.device:
        raise SonicError(
            f"the values are on {values.device}, and the layer on {x.device}. "
            f'Pass values.to("{x.device}").'
        )
    form = _ScratchProducts(scratch, index, len(values), mode.by_columns)
    rows = x.t() if mode.by_columns else as_rows(x)
    # A numpy operand may be wider than the layer, and gets no gradient.
    values = values if x.dtype is dtype else values.detach()
    y = contract(form, values, y=rows) if mode.transposed else contract(form, values, rows)

    group = scratch.rank_group
    if group and group.pe and scratch.sides(mode.transposed)[1].data is Data.ONE:
        if not is_tracked(y):
            return None
        # A result of no features lets this rank join the backward pass.
        y = y[:, :0]
    elif bias is not None and mode.with_bias:
        y = (y + bias).to(y.dtype)
    y = y.t() if mode.by_columns else y.reshape(*x.shape[:-1], y.shape[1])
    # Autograd refuses to change a view in place if it was made in another grad mode.
    return y if needs_dispatch(y) else y.detach()


@dataclass(frozen=True, eq=False)
class _ScratchProducts:
    """Gives `contract` a scratch layer's three products. Each first writes the values it needs."""

    layer: "Layer"
    index: ValueIndex
    count: int
    by_columns: bool

    def product(self, values: Tensor, x: Tensor) -> Tensor:
        return self._multiply(values, x, transposed=False)

    def transposed(self, values: Tensor, y: Tensor) -> Tensor:
        return self._multiply(values, y, transposed=True)

    def sampled(self, x: Tensor, y: Tensor) -> Tensor:
        self._check_is_current()
        blocks = self.layer.blocks(x.detach(), y.detach())
        return self.index.gradient(*blocks, x.new_empty(()).expand(self.count))

    def _multiply(self, values: Tensor, x: Tensor, *, transposed: bool) -> Tensor:
        self._check_is_current()
        layer, by_columns = self.layer, self.by_columns
        values, x = values.detach().contiguous(), x.detach()
        with layer.value_tables.exclusive(self.index):
            for one in self.index.held:
                one.shard.write_values(one.of(values), transposes=transposed)
            y = layer.multiply(
                x.t() if by_columns else x,
                transposed=transposed,
                with_bias=False,
                by_columns=by_columns,
            )
        if y is None:
            return x.new_zeros(len(x), layer.sides(transposed)[1].width)
        return y.t() if by_columns else y

    def _check_is_current(self) -> None:
        if self.layer.value_tables.index(self.layer) is not self.index:
            raise SonicError(
                "the layer was moved or cast between a call and its backward pass. "
                "Call backward first, or call the layer again."
            )


def _checked(layer: "Layer", values: object, count: int | None) -> Tensor:
    if not isinstance(values, Tensor) or is_dtensor(values):
        raise SonicError(
            f"the values are a {type(values).__name__}. Give a plain tensor with a value for each "
            "entry of the weight's CSR."
        )
    if values.layout is not torch.strided or values.is_nested or values.is_meta:
        raise SonicError(
            "the values are sparse, nested or on the meta device. Give a dense vector, such as "
            "weight.to_sparse_csr().values()."
        )
    if values.ndim != 1 or count not in (None, len(values)):
        raise SonicError(
            f"the values have shape {tuple(values.shape)}, and the pattern has {count} entries. "
            "Give a vector with one for each entry of the weight's CSR. Stored zeros count, a "
            "repeated entry counts once, and a dense weight has only its nonzeros."
        )
    if values.dtype is not (dtype := layer.torch_dtype):
        raise SonicError(
            f"the values are {values.dtype}, and the weight is {dtype}. Cast them to {dtype}."
        )
    return values


@contextlib.contextmanager
def _apart_from_the_call() -> Iterator[None]:
    """Lets tensors be made that outlive a call, whatever transform or mode that is under."""
    with temporarily_clear_interpreter_stack(), torch.inference_mode(False), torch.no_grad():
        yield


def _scratch_of(layer: "Layer", index: ValueIndex) -> tuple["Layer", Tensor | None]:
    """Copies a layer but for its hooks, and takes the bias out of the copy."""
    shared = [layer.layout, getattr(layer, "plan", None)]
    memo: dict[int, object] = {id(one): one for one in shared}
    for module in layer.modules():
        hooks = (value for name, value in vars(module).items() if name.endswith("_hooks"))
        memo |= {id(one): OrderedDict() for one in hooks if one}
    scratch = copy.deepcopy(layer, memo)
    scratch.weight_wants_gradient = False
    bias = None
    if layer.has_bias:
        # With zeros for values, a product is the bias, wherever the plan adds and sends it.
        like = torch.empty(0, dtype=layer.torch_dtype, device=layer.device)
        write(scratch, like.new_zeros(index.count or 0))
        bias = scratch.compute(like.new_zeros(1, layer.sides(False)[0].width))
        for shard in scratch.local_shards():
            shard.drop_bias()
        scratch.value_tables.forget()
    return scratch, bias
