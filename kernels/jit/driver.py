"""Loads and launches a compiled kernel through the CUDA driver.

Triton's launcher takes longer on the host than a small product does on the GPU, and has no way
to ask for a cluster without changing what the kernel's tensors mean.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from ctypes import addressof, c_uint32, c_uint64, c_void_p

import torch
from cuda.bindings import driver

from sonic.kernels.gemm.interface import KernelFailure
from sonic.kernels.jit.compiler import Binary
from sonic.kernels.jit.cuda import capability_of, checked, entry_point

_SET_AT_EACH_LAUNCH = {"x", "x_stride", "x_map", "batch", "y", "partials", "flags", "token_scales"}
_SET_AT_EACH_LAUNCH |= {"experts", "index_words", "sorted", "slots_per_row"}
_TRITON_PARAMETERS = 12
"""Triton adds at most so many parameters after a kernel's own. They are never read."""
_TENSOR_MAP_BYTES = 128
"""This is the size of a `CUtensorMap`, and also its alignment from CUDA 13 on."""
_SWIZZLES = {
    32: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_32B,
    64: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    128: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}
_ELEMENT_TYPES = {
    8: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    16: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
}
"""TMA only copies `x`, so it needs no more than the number of bits in a value."""


class LoadedKernel:
    """Holds a binary for one device. It is tied to no context, and runs in that of its stream."""

    def __init__(self, binary: Binary, device: torch.device) -> None:
        self.binary = binary
        doing = f"loading {binary.name}"
        library = checked(driver.cuLibraryLoadData(binary.cubin, [], [], 0, [], [], 0), doing)
        kernel = checked(driver.cuLibraryGetKernel(library, binary.name.encode()), doing)
        names = driver.CUfunction_attribute
        for attribute, value in (
            (names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared_bytes),
            (names.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
        ):
            checked(driver.cuKernelSetAttribute(attribute, value, kernel, device.index), doing)
        # A launch takes a kernel of a library in place of a function.
        self.handle = driver.CUfunction(int(kernel))

        # Hosts are little-endian, so a 32-bit parameter is read from the start of its 64-bit field.
        fields = [(name, c_uint64) for name in (*binary.parameters, "unread")]
        self.argument_type = type("Arguments", (ctypes.Structure,), {"_fields_": fields})


def load(compile: Callable[[int], Binary], device: torch.device) -> LoadedKernel:
    """Compiles for a device's capability and loads the result, or raises `KernelFailure`."""
    binary = compile(capability_of(device))
    try:
        return LoadedKernel(binary, device)
    except RuntimeError as error:
        raise KernelFailure(f"was refused by the driver ({error})") from error


class PreparedLaunch:
    """Holds a grid and all the arguments that stay the same from one call to the next."""

    def __init__(self, kernel: LoadedKernel, programs: int, cluster: int, **fixed: int) -> None:
        """Prepares a grid of `programs` clusters. `fixed` gives arguments by their names."""
        binary = kernel.binary
        expected = set(binary.parameters) - _SET_AT_EACH_LAUNCH
        if set(fixed) != expected:
            raise TypeError(f"{binary.name} takes {sorted(expected)}, but got {sorted(fixed)}")
        self._kernel = kernel
        self._lock = threading.Lock()
        self._arguments = kernel.argument_type(**fixed)
        self._config = _launch_config(binary, programs, cluster)
        self._stream = 0

        start = addressof(self._arguments)
        names = (*binary.parameters, *["unread"] * _TRITON_PARAMETERS)
        addresses = [start + getattr(kernel.argument_type, name).offset for name in names]
        self._x_map = None
        if "x_map" in binary.parameters:
            self._x_map = _TensorMap(binary)
            addresses[names.index("x_map")] = self._x_map.address
        self._pointers = (c_void_p * len(addresses))(*addresses)
        # The wrapper in cuda-bindings would look at each argument anew in every call.
        self._launch = functools.partial(
            entry_point("cuLaunchKernelEx", 11060),
            c_void_p(self._config.getPtr()),
            c_void_p(int(kernel.handle)),
            self._pointers,
            None,
        )

    def run(
        self,
        *,
        x: int,
        x_cols: int,
        x_stride: int,
        batch: int,
        y: int,
        partials: int,
        flags: int,
        token_scales: int,
        stream: int,
    ) -> None:
        """Launches with tensors at these addresses. A context of the device must be current.

        `x_stride` counts the values between tokens, or between columns for a transposed variant.
        """
        arguments = self._arguments
        with self._lock:
            arguments.batch = batch
            arguments.y = y
            arguments.partials = partials
            arguments.flags = flags
            if token_scales:
                arguments.token_scales = token_scales
            if self._x_map is None:
                arguments.x = x
                arguments.x_stride = x_stride
            else:
                self._x_map.describe(x, batch, x_cols, x_stride)
            self._submit(stream)

    def run_with(self, stream: int, **values: int) -> None:
        """Launches a kernel that has no tensor map, with these values of its other arguments."""
        with self._lock:
            for name, value in values.items():
                setattr(self._arguments, name, value)
            self._submit(stream)

    def _submit(self, stream: int) -> None:
        if stream != self._stream:
            self._config.hStream = driver.CUstream(stream)
            self._stream = stream
        if status := self._launch():
            checked((status,), f"launching {self._kernel.binary.name}")


def _launch_config(binary: Binary, programs: int, cluster: int) -> driver.CUlaunchConfig:
    """Describes a launch on the default stream."""
    names = driver.CUlaunchAttributeID
    attributes = []
    if binary.variant.config.path == "hopper":
        # This asks for programmatic dependent launch (PDL).
        overlap = driver.CUlaunchAttribute()
        overlap.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        attributes.append(overlap)
    if cluster > 1:
        size = driver.CUlaunchAttribute()
        size.id = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size.value.clusterDim.x = cluster
        size.value.clusterDim.y = size.value.clusterDim.z = 1
        attributes.append(size)

    config = driver.CUlaunchConfig()
    config.gridDimX = programs * cluster
    config.blockDimX = binary.threads
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.sharedMemBytes = binary.shared_bytes
    config.attrs = attributes
    config.numAttrs = len(attributes)
    return config


class _TensorMap:
    """Keeps TMA's description of `x` at a fixed address, and encodes it again when `x` changes."""

    def __init__(self, binary: Binary) -> None:
        variant = binary.variant
        bits = variant.precision.operand.bits
        tokens = variant.config.batch_tile
        self._transposed = variant.transposed
        self._value_bytes = bits // 8
        self._memory = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
        self.address = -(-addressof(self._memory) // _TENSOR_MAP_BYTES) * _TENSOR_MAP_BYTES
        self._x = 0
        self._sizes: tuple[int, ...] = ()

        # The driver lists dimensions from the innermost out.
        box = (min(tokens, 64), 64) if variant.transposed else (128 // self._value_bytes, tokens)
        self._base = c_void_p()
        self._lengths = (c_uint64 * 2)()
        self._stride_bytes = (c_uint64 * 1)()
        # The wrapper in cuda-bindings is slower, and writes to an object of its own that lacks the
        # alignment which the driver asks for.
        self._encode = functools.partial(
            entry_point("cuTensorMapEncodeTiled", 12000),
            c_void_p(self.address),
            int(_ELEMENT_TYPES[bits]),
            len(box),
            self._base,
            self._lengths,
            self._stride_bytes,
            (c_uint32 * 2)(*box),
            (c_uint32 * 2)(1, 1),
            int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(_SWIZZLES[box[0] * self._value_bytes]),
            int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )
        self._move = functools.partial(
            entry_point("cuTensorMapReplaceAddress", 12000), c_void_p(self.address), self._base
        )

    def describe(self, x: int, batch: int, cols: int, stride: int) -> None:
        """Makes the map describe the matrix at address `x`."""
        sizes = (batch, cols, stride)
        if sizes != self._sizes:
            self._lengths[0] = batch if self._transposed else cols
            self._lengths[1] = cols if self._transposed else batch
            self._stride_bytes[0] = stride * self._value_bytes
            update = self._encode
        elif x != self._x:
            update = self._move
        else:
            return
        self._sizes = ()
        self._base.value = self._x = x
        status = update()
        if status:
            checked((status,), "describing x")
        self._sizes = sizes
