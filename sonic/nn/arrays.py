"""Lets numpy and scipy use a layer: its dtype as they see it, and their rules of promotion."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sonic.core.errors import SonicError

Array = NDArray[Any]
_NUMPY_TYPES: dict[torch.dtype, np.dtype[Any]] = {
    torch.float16: np.dtype(np.float16),
    torch.bfloat16: np.dtype(np.float32),
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}
"""The narrowest numpy type that holds every value of each torch type."""


class OperatorDType:
    """Stands for a layer's dtype in torch and in numpy, neither of which takes the other's.

    It equals both, and either takes it as `dtype=`. numpy takes a 16-bit type as float32, the
    narrowest that scipy's solvers have.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.torch = dtype
        self.dtype = np.promote_types(_NUMPY_TYPES[dtype], np.float32)
        """numpy reads this attribute of any object that it is given as a type."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.torch if hasattr(self.torch, name) else self.dtype, name)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, OperatorDType | torch.dtype):
            return self.torch is (other.torch if isinstance(other, OperatorDType) else other)
        return self.torch is not torch.bfloat16 and bool(_NUMPY_TYPES[self.torch] == other)

    def __hash__(self) -> int:
        return hash(self.torch)

    def __repr__(self) -> str:
        return repr(self.torch)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, lambda one: one.torch, (args, kwargs or {}))
        return function(*args, **kwargs)


def promoted_product(
    multiply: Callable[[Tensor, bool], Tensor | None],
    array: Array,
    dtype: torch.dtype,
    device: torch.device,
) -> Array | None:
    """Multiplies an array by a real weight of `dtype`, in the type that numpy would use.

    `multiply` is also told whether to add the bias, which only the real part gets.
    """
    result_type, real_type = _promoted(array.dtype, dtype)
    real = multiply(as_tensor(array.real, device, real_type), True)
    if result_type is real_type:
        return None if real is None else real.numpy(force=True)
    imaginary = multiply(as_tensor(array.imag, device, real_type), False)
    if real is None or imaginary is None:
        return None
    return torch.complex(real, imaginary).numpy(force=True)


def as_tensor(array: Array, device: torch.device, dtype: np.dtype[Any] | None = None) -> Tensor:
    """Gives an array's values on a device, in its own memory if torch can share that."""
    array = np.asarray(array, array.dtype.newbyteorder("=") if dtype is None else dtype)
    flags = array.flags
    if not (flags.forc and flags.behaved) or min(array.strides, default=0) < 0:
        array = array.copy()
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.to(device)


@cache
def _promoted(given: np.dtype[Any], dtype: torch.dtype) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """Gives the type of a product, and that of its real part."""
    if given.kind in "biufc":
        result = np.promote_types(given, _NUMPY_TYPES[dtype])
        real = np.finfo(result).dtype if result.kind == "c" else result
        if real.itemsize <= 8:
            return result, real
    raise SonicError(
        f"the array is of {given}, and a layer multiplies numbers of at most double precision. "
        "Pass array.astype(float), or array.astype(complex)."
    )
