"""Compiles each grouped kernel once in a process, and checks it before its first use."""

from functools import lru_cache, partial

import torch

from sonic.core.cost.routed import SORTED_IN_KERNEL
from sonic.core.precision import Precision
from sonic.core.tiles import Format
from sonic.kernels.gemm.grouped.configs import (
    MOST_EXPERTS,
    GroupedVariant,
    bins_for,
)
from sonic.kernels.gemm.grouped.heuristics import GroupedChoice
from sonic.kernels.gemm.grouped.interface import GroupedKernel
from sonic.kernels.gemm.grouped.launcher import TunedGrouped
from sonic.kernels.gemm.grouped.portable import PortableGrouped
from sonic.kernels.gemm.grouped.probe import GroupedProbe
from sonic.kernels.gemm.grouped.stack import Stack
from sonic.kernels.gemm.interface import KernelFailure, Target
from sonic.kernels.gemm.split_k import has_long_rows
from sonic.kernels.gemm.tuned.configs import Variant
from sonic.kernels.gemm.tuned.launcher import store_vector
from sonic.kernels.jit.compiler import compile_grouped
from sonic.kernels.jit.driver import LoadedKernel, load
from sonic.kernels.jit.selfcheck import Probe, passes, remembered
from sonic.kernels.mosaic.tiled import is_mostly_subnormal

_FORMATS = (Format.TWO_FOUR, Format.DENSE)
_NARROW_AND_WIDE = (40, 250)
"""With so many slots, a probe takes the narrow and the wide batch tile of `blocks.py`."""
_tuned: dict[tuple[GroupedVariant, torch.device, bool], LoadedKernel | KernelFailure] = {}
_portable: dict[tuple[Precision, torch.device], KernelFailure | None] = {}


def checked_tuned(path: str, stack: Stack, target: Target, share: float) -> TunedGrouped:
    """Lays a stack out for a tuned path, or raises `KernelFailure` if that cannot work here."""
    count = len(stack.experts)
    if count > MOST_EXPERTS:
        raise KernelFailure(f"takes at most {MOST_EXPERTS} experts on a device, and not {count}")
    if has_long_rows(stack):
        raise KernelFailure(f"cannot sum {stack.census.shape[1]} columns accurately for experts")
    if any(is_mostly_subnormal(expert, target.device) for expert in stack.experts):
        raise KernelFailure("cannot round an expert whose values are subnormal in fp16")
    precision = target.precision(stack.dtype, stack.quantization)
    vector = store_vector(stack.expert_shape[0])

    def load_kernel(choice: GroupedChoice, is_sorted: bool) -> LoadedKernel:
        tiles = Variant(choice.config, precision, vector)
        variant = GroupedVariant(tiles, bins_for(count), choice.narrower)
        key = (variant, target.device, is_sorted)
        return remembered(_tuned, key, partial(_checked_variant, *key))

    kernel = TunedGrouped(path, stack, target, load_kernel, bins_for(count), share)
    # A layout that fails in a later call must be kept for any CUDA graph, and this one need not.
    kernel.launch_for((1, 1))
    return kernel


def _checked_variant(
    variant: GroupedVariant, device: torch.device, is_sorted: bool
) -> LoadedKernel:
    """Runs a variant on probes, with and without stream-K, and with batch tiles of any fill.

    With `is_sorted` they have so many slots that other launches sort them.
    """
    config = variant.tiles.config
    loaded = load(partial(compile_grouped, variant), device)
    tiles = variant.tiles
    for probe in _probes(tiles.precision, device, config.formats, tiles.vector):
        kernel = TunedGrouped(
            config.path, probe.stack, probe.target, lambda *_: loaded, variant.bins
        )
        for programs, most_split, filled in ((2, 0, 1), (29, 29, 7), (29, 29, 3)):
            choice = GroupedChoice(config, variant.narrower, programs, most_split, least_share=3)
            slots = filled * config.batch_tile + is_sorted * (SORTED_IN_KERNEL + 1)
            probe.verify(partial(kernel.run_as, choice), slots)
    return loaded


@lru_cache(maxsize=4)
def _probes(
    precision: Precision, device: torch.device, formats: tuple[Format, ...], vector: int
) -> list[GroupedProbe]:
    """Gives a probe whose bands differ in length, and one whose bands do not."""
    single = Probe(precision, device, 1, 101 if vector == 1 else 100, formats)
    only_dense = Format.TWO_FOUR not in formats
    return [GroupedProbe(single, is_regular=one, only_dense=only_dense) for one in (False, True)]


def checked_portable(stack: Stack, target: Target) -> PortableGrouped:
    """Builds the portable kernel, or raises `KernelFailure` if it fails its check."""
    key = (target.precision(stack.dtype, stack.quantization), target.device)
    remembered(_portable, key, partial(_check_portable, *key))
    return PortableGrouped(stack, target)


def _check_portable(precision: Precision, device: torch.device) -> None:
    probe = GroupedProbe(Probe(precision, device, 1, 101, _FORMATS))
    kernel = PortableGrouped(probe.stack, probe.target)
    for slots in _NARROW_AND_WIDE:
        probe.verify(kernel, slots)


def has_gradient(path: str, precision: Precision, device: torch.device) -> bool:
    """Checks the transposed product of a path's layout at its first use, and warns if it fails."""
    check = _check_stored_gradient if path == "portable" else _check_panel_gradient
    return passes("grouped gradient", check, _FORMATS, precision, device)


def _check_stored_gradient(single: Probe) -> None:
    probe = GroupedProbe(single)
    _verify_gradient(probe, PortableGrouped(probe.stack, probe.target))


def _check_panel_gradient(single: Probe) -> None:
    probe = GroupedProbe(single)
    _verify_gradient(
        probe, TunedGrouped("ampere", probe.stack, probe.target, _never_loaded, bins_for(0))
    )


def _verify_gradient(probe: GroupedProbe, kernel: GroupedKernel) -> None:
    for slots in _NARROW_AND_WIDE:
        probe.verify(kernel.transposed, slots, transposed=True)


def _never_loaded(choice: GroupedChoice, is_sorted: bool) -> LoadedKernel:
    raise AssertionError("a gradient needs no tuned kernel")
