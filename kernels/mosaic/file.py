"""The file of a packed weight: safetensors. `docs/files.md` lists its arrays.

A plain weight is written as version 1, a quantised one as version 2, a stack of experts as
version 3, and a weight with stored zeros as version 4.
"""

import os
from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from sonic.core.census import Ints, TileCensus
from sonic.core.dtypes import DType, NarrowType
from sonic.core.errors import SonicError
from sonic.core.experts import MOST_EXPERTS
from sonic.core.pattern import Orders, Pattern
from sonic.core.tiles import RAGGED, TILE, Format, tiles_along
from sonic.core.validation import Section
from sonic.kernels.formats import FORMATS
from sonic.kernels.formats.interface import Packed
from sonic.kernels.formats.scattered import Scattered, index_dtype
from sonic.kernels.formats.zeros import as_words, has_marks
from sonic.kernels.gemm.interface import torch_dtype
from sonic.kernels.mosaic.array_file import ArrayFile, Arrays, Header
from sonic.kernels.mosaic.mosaic import Mosaic, allocate_tiles, pack
from sonic.kernels.mosaic.quantization import Quantization, are_valid_codes
from sonic.kernels.mosaic.quantized import DTYPES
from sonic.kernels.mosaic.stacked import Stacked
from sonic.kernels.mosaic.tiled import overflows

HEADER_KEY = "sonic.mosaic"
"""A safetensors file is a packed weight if its metadata has this key."""

_FILE = ArrayFile("packed weight", HEADER_KEY, 4, "Use sonic.load_matrix for a plain one.")
_WITH_STORED_ZEROS = 4
_Length = Annotated[int, Field(strict=True, ge=0, lt=1 << 62)]
CENSUS_DTYPES = {
    **dict.fromkeys(("tile_rows", "tile_cols", "nonzeros"), torch.int64),
    "fits_two_four": torch.bool,
    "formats": torch.uint8,
}
"""These are the arrays of a census, and the type in which a file has each."""
_ORDERS = ("row_order", "col_order")
_SCALES = ("scales", "zero_points")


class _QuantizationHeader(Section):
    type: NarrowType
    block: tuple[_Length | None, _Length | None]
    zero_points: Annotated[bool, Field(strict=True)]


class _MosaicHeader(Section):
    version: int
    shape: tuple[_Length, _Length]
    dtype: DType
    quantization: _QuantizationHeader | None = None
    crc32: int | None = None


class _StackHeader(Section):
    version: Literal[3]
    experts: Annotated[int, Field(strict=True, ge=1, le=MOST_EXPERTS)]
    each: Header
    """The header that each expert would have in a file of its own."""
    crc32: int | None = None


def write_mosaic(mosaic: Mosaic, path: str | os.PathLike[str]) -> None:
    _FILE.write(path, *_contents(mosaic))


def write_stack(stack: Stacked, path: str | os.PathLike[str]) -> None:
    """Writes the arrays of each expert's mosaic, with its number before their names."""
    mosaics = (pack(expert) for expert in stack)
    # Experts share one header, and their values are never updated.
    each = [_contents(pack(one.to_dense()) if _has_stored_zeros(one) else one) for one in mosaics]
    arrays = {
        f"{expert}.{name}": array.clone()
        for expert, (_, own) in enumerate(each)
        for name, array in own.items()
    }
    _FILE.write(path, {"version": 3, "experts": len(stack), "each": each[0][0]}, arrays)


def _contents(mosaic: Mosaic) -> tuple[Header, Arrays]:
    # The census of scattered tiles can be larger than their entries, and follows from them.
    listed = mosaic.census.among(~mosaic.census.stored_as(Format.SCATTERED)).arrays()
    listed |= dict(zip(_ORDERS, mosaic.orders or (), strict=False))
    arrays = {name: torch.tensor(array, device="cpu") for name, array in listed.items()}
    for format in Format:
        for name, array in mosaic.packed(format).arrays.items():
            arrays[_key(format, name)] = array.cpu()
    header: Header = {"version": 1, "shape": mosaic.shape, "dtype": DType.parse(mosaic.dtype).value}
    if _has_stored_zeros(mosaic):
        header["version"] = _WITH_STORED_ZEROS
    quantization = mosaic.quantization
    if quantization is not None:
        arrays |= dict(zip(_SCALES, quantization.to(torch.device("cpu")).tensors, strict=False))
        header["version"] = 2
        header["quantization"] = {
            "type": quantization.type.value,
            "block": quantization.block,
            "zero_points": quantization.zero_points is not None,
        }
    return header, arrays


def _has_stored_zeros(mosaic: Mosaic) -> bool:
    return mosaic.marks_zeros and any(map(has_marks, mosaic.values.values()))


def read_mosaic(path: str | os.PathLike[str]) -> Mosaic | Stacked:
    return _FILE.read(path, _packed_weight)


def _packed_weight(data: Header, arrays: Arrays) -> Mosaic | Stacked:
    if "experts" not in data:
        return _mosaic(data, arrays)
    header = _StackHeader.read(data, "its header")
    by_expert: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, array in arrays.items():
        expert, _, name = key.partition(".")
        by_expert[expert][name] = array
    return Stacked(tuple(_mosaic(header.each, by_expert[str(n)]) for n in range(header.experts)))


def is_reordered(names: Container[str]) -> bool:
    """Tells from the names of a file's arrays whether its weight is reordered."""
    return _ORDERS[0] in names


def _key(format: Format, name: str) -> str:
    """Gives the name of a format's array in the file, such as "two_four.positions"."""
    return f"{format.name.lower()}.{name}"


def _mosaic(data: Header, arrays: Arrays) -> Mosaic:
    """Assembles a mosaic. Kernels trust its arrays with their addresses, so all are checked."""
    header = _MosaicHeader.read(data, "its header")
    shape = header.shape
    dtype = torch_dtype(header.dtype)
    _require(shape[0] * shape[1] < 2**63, f"its shape is {shape[0]}×{shape[1]}")

    census = _read_census(arrays, shape)
    quantization = _read_quantization(arrays, header)
    packed = {
        format: _read_tiles(arrays, format, census, dtype, quantization) for format in FORMATS
    }
    entries = _read_scattered(arrays, shape, dtype)
    packed[Format.SCATTERED] = entries.packed
    pattern = Pattern(shape, entries.rows.long().numpy(), entries.cols.long().numpy())
    orders = _read_orders(arrays, shape)
    mosaic = Mosaic.of(_with_scattered(census, pattern), packed, orders, quantization)
    if quantization is not None:
        _check_codes(mosaic, quantization.type)
    mosaic = replace(mosaic, marks_zeros=header.version == _WITH_STORED_ZEROS)
    _check_edges(mosaic)
    return mosaic


def _read_quantization(arrays: Arrays, header: _MosaicHeader) -> Quantization | None:
    described = header.quantization
    versions = (1, _WITH_STORED_ZEROS) if described is None else (2,)
    _require(header.version in versions, "its version does not suit its values")
    expected = () if described is None else _SCALES[: 1 + described.zero_points]
    for name in _SCALES:
        fault = "missing" if name in expected else "not in its header"
        _require((name in arrays) == (name in expected), f"{name} is {fault}")
    if described is None:
        return None
    points = None
    if described.zero_points:
        points = _read_array(arrays, "zero_points", torch.uint8, None, None)
    quantization = Quantization(described.type, arrays["scales"], described.block, points)
    if found := quantization.find_fault(header.shape):
        raise SonicError(found)
    return quantization


def _check_codes(mosaic: Mosaic, type: NarrowType) -> None:
    """Refuses what a quantised weight cannot hold."""
    _require(mosaic.dtype in DTYPES, f"it is quantised for x of {DType.parse(mosaic.dtype)}")
    is_irregular = mosaic.orders is not None or any(map(mosaic.census.has, RAGGED))
    _require(not is_irregular, "it is quantised, and is reordered or has bitmap or scattered tiles")
    codes = (chunk.packed.values for chunk in mosaic.chunks(mosaic.device))
    _require(all(are_valid_codes(some, type) for some in codes), "an fp8 value is NaN or -0")
    _require(not overflows(mosaic, mosaic.device), "a value overflows once it is scaled")


def _read_array(arrays: Arrays, key: str, dtype: torch.dtype, *lengths: int | None) -> Tensor:
    """Gives an array that must have this type and these lengths. None allows any length."""
    _require(key in arrays, f"{key} is missing")
    found = arrays[key]
    sizes = zip(lengths, found.shape, strict=False)
    fits = found.ndim == len(lengths) and all(length in (None, size) for length, size in sizes)
    _require(fits and found.dtype is dtype, f"{key} is {found.dtype} of {tuple(found.shape)}")
    return found


def _read_census(arrays: Arrays, shape: tuple[int, int]) -> TileCensus:
    """Reads the census of all but the scattered tiles."""
    count = len(_read_array(arrays, "formats", torch.uint8, None))
    columns = {
        name: _read_array(arrays, name, dtype, count).numpy()
        for name, dtype in CENSUS_DTYPES.items()
    }
    census = TileCensus(shape, **columns)
    _check_places(census.tile_rows, census.tile_cols, tuple(map(tiles_along, shape)), "tiles")
    _require(np.isin(census.formats, [f.code for f in FORMATS]).all(), "a format is unknown")
    _require(((census.nonzeros > 0) & (census.nonzeros <= TILE**2)).all(), "a count is impossible")
    return census


def _read_tiles(
    arrays: Arrays,
    format: Format,
    census: TileCensus,
    dtype: torch.dtype,
    quantization: Quantization | None,
) -> Packed:
    nonzeros = census.nonzeros[census.stored_as(format)]
    module = FORMATS[format]
    expected = allocate_tiles(format, census, dtype, quantization, torch.device("meta")).arrays
    if not (len(nonzeros) or any(_key(format, name) in arrays for name in expected)):
        # A file has no arrays for a format that is newer than it is.
        return allocate_tiles(format, census, dtype, quantization, torch.device("cpu"))
    found = {
        name: _read_array(arrays, _key(format, name), like.dtype, *like.shape)
        for name, like in expected.items()
    }
    packed = Packed.from_arrays(found)
    fault = module.find_fault(packed, nonzeros)
    if fault is not None:
        raise SonicError(fault)
    return packed


def _read_scattered(arrays: Arrays, shape: tuple[int, int], dtype: torch.dtype) -> Scattered:
    values = _read_array(arrays, _key(Format.SCATTERED, "values"), dtype, None)
    rows, cols = (
        _read_array(arrays, _key(Format.SCATTERED, name), index_dtype(*shape), len(values))
        for name in ("rows", "cols")
    )
    return Scattered(rows, cols, values)


def _read_orders(arrays: Arrays, shape: tuple[int, int]) -> Orders | None:
    if not any(name in arrays for name in _ORDERS):
        return None
    pairs = zip(_ORDERS, shape, strict=True)
    orders = Orders(*(_read_array(arrays, name, torch.int64, n).numpy() for name, n in pairs))
    is_whole = all(np.array_equal(np.sort(order), range(len(order))) for order in orders)
    _require(is_whole, "an order is not a permutation")
    return orders


def _check_edges(mosaic: Mosaic) -> None:
    """Refuses tiles on the last row or column that have values beyond the weight's shape."""
    whole_rows, height = divmod(mosaic.shape[0], TILE)
    whole_cols, width = divmod(mosaic.shape[1], TILE)
    for chunk in mosaic.chunks(mosaic.device):
        is_low = torch.from_numpy(mosaic.census.tile_rows[chunk.index] == whole_rows)
        is_right = torch.from_numpy(mosaic.census.tile_cols[chunk.index] == whole_cols)
        if is_low.any() or is_right.any():
            tiles = as_words(chunk.unpack()) if mosaic.marks_zeros else chunk.unpack()
            spills = tiles[is_low, height:].any() or tiles[is_right, :, width:].any()
            _require(not spills, "values lie outside the weight")


def _check_places(rows: Ints, cols: Ints, shape: tuple[int, ...], what: str) -> None:
    """Refuses places that are outside `shape`, repeated, or not in row-major order."""
    inside = (rows >= 0) & (rows < shape[0]) & (cols >= 0) & (cols < shape[1])
    _require(inside.all(), f"{what} lie outside the weight")
    _require((np.diff(rows * shape[1] + cols) > 0).all(), f"{what} are out of order")


def _with_scattered(census: TileCensus, pattern: Pattern) -> TileCensus:
    """Adds to a census the scattered tiles in which these entries lie."""
    _check_places(pattern.rows, pattern.cols, pattern.shape, "entries")
    own = pattern.census(DType.FP32)
    own = replace(own, formats=np.full_like(own.formats, Format.SCATTERED.code))
    both = {n: np.concatenate([a, own.arrays()[n]]) for n, a in census.arrays().items()}
    places = both["tile_rows"] * tiles_along(census.shape[1]) + both["tile_cols"]
    order = np.argsort(places, kind="stable")
    _require(np.diff(places[order]).all(), "a tile is stored twice")
    return TileCensus(census.shape, **{name: array[order] for name, array in both.items()})


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise SonicError(otherwise)
