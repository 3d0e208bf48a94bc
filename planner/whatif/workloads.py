"""A workload with another sparsity or dtype, made without looking at the weight again."""

from dataclasses import replace

from sonic.core.census import AnalyticCensus, TileCensus
from sonic.core.dtypes import DType
from sonic.core.errors import SonicError
from sonic.core.tiles import tiles_along
from sonic.planner.workload import Workload

AnyWorkload = Workload


def varied(workload: AnyWorkload, sparsity: str | None, dtype: str | None) -> AnyWorkload:
    """Under another sparsity, only the shape of a real weight is left."""
    if sparsity is None and dtype is None:
        return workload
    element, census = DType.parse(dtype or workload.dtype), workload.census
    if workload.op.is_elementwise:
        if sparsity not in (None, "dense"):
            raise SonicError(f"{workload.op} has no weight to be sparse. Vary something else.")
        return Workload.elementwise(workload.shape[0], op=workload.op, dtype=element)
    if sparsity is not None:
        return Workload.matmul(workload.shape, sparsity=sparsity, dtype=element)
    if isinstance(census, AnalyticCensus):
        return replace(workload, census=replace(census, dtype=element), dtype=element)
    if element is workload.dtype:
        return workload
    reordered = workload.reordered and _stored_in(workload.reordered, element)
    return replace(workload, census=_stored_in(census, element), dtype=element, reordered=reordered)


def is_real(workload: AnyWorkload) -> bool:
    return isinstance(workload.census, TileCensus)


def is_dense(workload: AnyWorkload) -> bool:
    return isinstance(workload.census, AnalyticCensus) and str(workload.census.sparsity) == "dense"


def is_elementwise(workload: AnyWorkload) -> bool:
    return workload.op.is_elementwise


def name_of(workload: AnyWorkload, *, with_sparsity: bool, with_dtype: bool) -> str:
    (rows, cols), census = workload.shape, workload.census
    dtype = f" {workload.dtype}" * with_dtype
    if workload.op.is_elementwise:
        return f"{workload.op} of {rows:,}{dtype} elements"
    pattern = f" {census.sparsity}" if with_sparsity and isinstance(census, AnalyticCensus) else ""
    return f"{rows}×{cols}{pattern}{dtype}"


def _stored_in(census: TileCensus, dtype: DType) -> TileCensus:
    places = census.tile_rows * tiles_along(census.shape[1]) + census.tile_cols
    return TileCensus.choosing(census.shape, places, census.nonzeros, census.fits_two_four, dtype)
