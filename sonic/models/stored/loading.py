"""Fills a model, usually one on the meta device, from a checkpoint."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sonic.core.dtypes import DType
from sonic.core.errors import SonicError, warn
from sonic.models.sites import Site
from sonic.models.stored.archive import Archive
from sonic.readers.checkpoint import read
from sonic.readers.matrix import cast

_Slot = tuple[str, nn.Module, str]
"""A tensor's key, the module that holds it, and its name there."""


def slots(model: nn.Module) -> dict[Tensor, list[_Slot]]:
    """Every parameter and buffer, with all the places that it is in."""
    found: dict[Tensor, list[_Slot]] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None:
                key = f"{prefix}.{name}" if prefix else name
                found.setdefault(tensor, []).append((key, module, name))
    return found


def tie_again(model: Any) -> None:
    """Some ways of building a Hugging Face model without weights untie its head."""
    if getattr(getattr(model, "config", None), "tie_word_embeddings", False):
        head = model.get_output_embeddings() if hasattr(model, "tie_weights") else None
        if head is not None and head.weight.is_meta:
            model.tie_weights()


def load_all_but(model: nn.Module, archive: Archive, later: Sequence[Site]) -> None:
    """Onto the host. Buffers that no checkpoint holds are computed anew."""
    places, held_back = slots(model), {site.stored for site in later}
    held_back |= {s.module.get_buffer("weight_mask") for s in later if "weight" in s.masked}
    for module in dict.fromkeys(_lacking(places, archive)):
        _recompute_buffers(model, module)
    for tensor, own in places.items():
        is_stored = any(key in archive.tensors for key, _, _ in own)
        if tensor not in held_back and (is_stored or isinstance(tensor, nn.Parameter)):
            _load_one(archive, tensor, own)
    for prefix, module in model.named_modules():
        for name, value in (vars(module) | module._buffers).items():
            is_masked = f"{name}_orig" in module._parameters or (
                name == "weight_mask" and value in held_back
            )
            if isinstance(value, Tensor) and value.is_meta and not is_masked:
                raise SonicError(
                    f'"{prefix}.{name}" is on the meta device, {archive.where} lacks it, and the '
                    "model cannot compute it again. Give it real values before sonic.optimize."
                )
    keys = {key.removesuffix("_orig") for own in places.values() for key, _, _ in own}
    if spare := [k for k in archive.tensors if k.endswith(".weight") and k not in keys]:
        warn(
            f'{archive.where}: the model has no use for {len(spare)} weights, such as "{spare[0]}".'
        )


def load_layers(sites: Sequence[Site], weight_of: Callable[[Site], Tensor]) -> None:
    for site in sites:
        weight = weight_of(site)
        stored = (weight.T if site.transposed else weight).contiguous()
        is_masked, parameter = (
            "weight" in site.masked,
            nn.Parameter(stored, site.stored.requires_grad),
        )
        setattr(site.module, "weight_orig" if is_masked else "weight", parameter)
        if is_masked:
            site.module.weight, site.module.weight_mask = stored, (stored != 0).to(stored.dtype)


def _load_one(archive: Archive, tensor: Tensor, own: list[_Slot]) -> None:
    key = next((key for key, _, _ in own if key in archive.tensors), own[0][0])
    values = in_dtype(read(archive.get(key, tuple(tensor.shape))), tensor.dtype, key)
    if isinstance(tensor, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
    for _, module, name in own:
        setattr(module, name, values)


def in_dtype(values: Tensor, dtype: torch.dtype, key: str) -> Tensor:
    """Refuses a cast that would overflow."""
    if values.dtype is dtype or dtype is not torch.float16:
        return values.to(dtype)
    narrowed = values.to(dtype)
    return cast(values, DType.FP16, key) if narrowed.isinf().any() else narrowed


def _lacking(places: dict[Tensor, list[_Slot]], archive: Archive) -> Iterator[nn.Module]:
    for tensor, own in places.items():
        if tensor.is_meta and not any(key in archive.tensors for key, _, _ in own):
            yield from (m for _, m, name in own if name in m._non_persistent_buffers_set)


def _recompute_buffers(model: nn.Module, module: nn.Module) -> None:
    """Through the means that initialise a model. A buffer that they do not write stays meta."""
    owners = [one for one in model.modules() if hasattr(one, "_init_weights")]
    nearest: Any = next((one for one in owners[::-1] if module in set(one.modules())), None)
    names = module._non_persistent_buffers_set
    metas = {n: t for n, t in module._buffers.items() if n in names and t is not None and t.is_meta}
    blanks = {name: torch.zeros_like(tensor, device="cpu") for name, tensor in metas.items()}
    versions = {name: blank._version for name, blank in blanks.items()}
    module._buffers.update(blanks)
    with torch.no_grad(), torch.random.fork_rng([]):
        if nearest is not None:
            nearest._init_weights(module)
        elif callable(reset := getattr(module, "reset_parameters", None)):
            reset()
    for name, blank in blanks.items():
        if module._buffers[name] is blank and blank._version == versions[name] and not blank.any():
            module._buffers[name] = metas[name]
