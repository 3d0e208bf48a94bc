"""Fills a model, usually one on the meta device, from a checkpoint."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sonic.core.dtypes import DType
from sonic.core.errors import SonicError, warn
from sonic.models.sites import Site, key_of
from sonic.models.stored.archive import Archive
from sonic.readers.casting import cast
from sonic.readers.checkpoint import read
from sonic.readers.model_folder import GENERATION, ModelFolder, read_config

EXTRA_STATE = "_extra_state"


class Slot(NamedTuple):
    key: str
    module: nn.Module
    name: str


def slots(model: nn.Module) -> dict[Tensor, list[Slot]]:
    """Every parameter and buffer, with all the places that it is in."""
    found: dict[Tensor, list[Slot]] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None:
                found.setdefault(tensor, []).append(Slot(key_of(prefix, name), module, name))
    return found


def tie_again(model: Any) -> None:
    """Some ways of building a Hugging Face model without weights untie its head."""
    if getattr(getattr(model, "config", None), "tie_word_embeddings", False):
        head = model.get_output_embeddings() if hasattr(model, "tie_weights") else None
        if head is not None and head.weight.is_meta:
            model.tie_weights()


def with_extra_state(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    named = model.named_modules()
    return ((n, m) for n, m in named if type(m).get_extra_state is not nn.Module.get_extra_state)


def load_generation_config(model: Any, folder: ModelFolder) -> None:
    """As `from_pretrained` would, and `from_config` does not."""
    present: Any = getattr(model, "generation_config", None)
    if hasattr(present, "from_dict") and (folder.path / GENERATION).is_file():
        model.generation_config = present.from_dict(read_config(folder.path / GENERATION))


def load_all_but(model: nn.Module, archive: Archive, later: Sequence[Site]) -> None:
    """Onto the host. Buffers that no checkpoint holds are computed anew."""
    places, held_back = slots(model), {site.stored for site in later}
    held_back |= {s.module.get_buffer("weight_mask") for s in later if "weight" in s.masked}
    for module in dict.fromkeys(_lacking(places, archive)):
        _recompute_buffers(model, module)
    unloaded = [
        own[0]
        for tensor, own in places.items()
        if tensor not in held_back and not _load_one(archive, tensor, own)
    ]
    for name, module in with_extra_state(model):
        if (stored := archive.tensors.get(key_of(name, EXTRA_STATE))) is not None:
            module.set_extra_state(read(stored))
    _refuse_meta(model, held_back, archive.where)
    if kept := [key for key, m, name in unloaded if name not in m._non_persistent_buffers_set]:
        warn(
            f'{archive.where}: lacks {len(kept)} buffers, such as "{kept[0]}". They are unchanged.'
        )
    keys = {slot.key.removesuffix("_orig") for own in places.values() for slot in own}
    if spare := [key for key in archive.tensors if key.endswith(".weight") and key not in keys]:
        warn(
            f'{archive.where}: the model has no use for {len(spare)} weights, such as "{spare[0]}".'
        )


def _refuse_meta(model: nn.Module, held_back: set[Tensor], where: str) -> None:
    for prefix, module in model.named_modules():
        for name, value in (vars(module) | module._buffers).items():
            is_empty = isinstance(value, Tensor) and value.is_meta and value not in held_back
            if is_empty and f"{name}_orig" not in module._parameters:
                raise SonicError(
                    f'"{key_of(prefix, name)}" is on the meta device, {where} lacks it, and the '
                    "model cannot compute it again. Give it real values before sonic.optimize."
                )


def load_layers(sites: Sequence[Site], weight_of: Callable[[Site], Tensor]) -> None:
    for site in sites:
        weight = weight_of(site)
        stored = (weight.T if site.transposed else weight).contiguous()
        setattr(site.module, site.stored_name, nn.Parameter(stored, site.stored.requires_grad))
        if "weight" in site.masked:
            site.module.weight, site.module.weight_mask = stored, (stored != 0).to(stored.dtype)


def _load_one(archive: Archive, tensor: Tensor, own: list[Slot]) -> bool:
    """False for a buffer that it lacks. A masked tensor may be stored with its mask applied."""
    keys = [slot.key for slot in own] + [re.sub("_(orig|mask)$", "", slot.key) for slot in own]
    key = next((key for key in keys if key in archive.tensors), None)
    if key is None and not isinstance(tensor, nn.Parameter):
        return False
    values = read(archive.get(key or keys[0], tuple(tensor.shape)))
    if own[0].key == f"{key}_mask":
        values = values != 0
    values = in_dtype(values, tensor.dtype, keys[0])
    if isinstance(tensor, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
    for _, module, name in own:
        setattr(module, name, values)
    return True


def in_dtype(values: Tensor, dtype: torch.dtype, key: str) -> Tensor:
    """Refuses a cast that would overflow."""
    if values.dtype is dtype or dtype is not torch.float16:
        return values.to(dtype)
    narrowed = values.to(dtype)
    return cast(values, DType.FP16, key) if narrowed.isinf().any() else narrowed


def _lacking(places: dict[Tensor, list[Slot]], archive: Archive) -> Iterator[nn.Module]:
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
