"""Checksums of a model's values, which ranks that split it must have in common."""

from torch import Tensor, nn

from sonic.models.opening import Opened
from sonic.models.sites import key_of
from sonic.models.stored.archive import Archive
from sonic.models.stored.loading import is_read_later
from sonic.models.stored.reopening import PackedFile
from sonic.runtime.agreement import Facts
from sonic.runtime.checksum import checksum


def weight_facts(model: nn.Module, opened: Opened) -> Facts:
    """One for each tensor that a checkpoint would store."""
    found = {}
    for prefix, module in model.named_modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            is_stored = name not in module._non_persistent_buffers_set
            if tensor is not None and is_stored and type(tensor) in (Tensor, nn.Parameter):
                found[key_of(prefix, name)] = checksum(tensor)
    if (archive := opened.values.archive) is not None:
        unread = (site.key("weight") for site in opened.sites if is_read_later(site))
        found |= {key: _of_stored(archive, key) for key in unread}
    return {f"the model's weights, first at {key}": value for key, value in found.items()}


def _of_stored(archive: Archive, key: str) -> str:
    """A rank reads only its own slices of a weight, so the first row stands for its file."""
    stored = archive.tensors[key]
    if isinstance(stored, PackedFile):
        return f"checksum {stored.file.checksum}"
    return checksum(stored[slice(1), slice(None)])
