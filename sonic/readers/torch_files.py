"""Reads what `torch.save` wrote, and runs none of its code."""

import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from sonic.core.errors import SonicError
from sonic.core.files import is_utf8, reading
from sonic.readers.contents import check_archive, check_checksums, check_growth, check_is_data
from sonic.readers.naming import choose_matrix

_MOST_ENTRIES = 1_000_000
_DEEPEST = 64


def read_torch(file: Path, name: str | None) -> Tensor:
    tensors = read_tensors(file, verify=True)
    key = choose_matrix(file, name, {key: tensor.shape for key, tensor in tensors.items()})
    # The tensor maps the file, and must not change or vanish if the file is written again.
    return tensors[key].clone()


def read_tensors(file: Path, *, verify: bool = False) -> dict[str, Tensor]:
    """They are read only as they are used, where the format allows. To `verify` reads them all."""
    with reading(file, "Give a file that torch.save wrote."):
        check_is_data(file)
        tensors, size = dict(_tensors_in(_load(file, verify), file)), file.stat().st_size
    for key, tensor in tensors.items():
        if tensor.is_meta or tensor.is_nested:
            raise SonicError(f'{file}: "{key}" has a shape and no plain values. Save real ones.')
        if tensor.layout is torch.strided:
            # With a stride of 0, one stored value stands for any number of them.
            check_growth(file, stored=size, unpacked=tensor.nbytes)
    return tensors


def _load(file: Path, verify: bool) -> object:
    try:
        may_map = False
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                check_archive(file, archive)
                if verify:
                    check_checksums(file, archive)
                # torch would take the compressed bytes of a mapped record for its values.
                may_map = all(m.compress_type == zipfile.ZIP_STORED for m in archive.infolist())
        may_map &= is_utf8(file)
        with (
            torch.sparse.check_sparse_tensor_invariants(),
            warnings.catch_warnings(action="ignore"),
        ):
            return torch.load(file, "cpu", weights_only=True, mmap=may_map)
    except (SonicError, MemoryError):
        raise
    except Exception as error:  # A damaged pickle fails in whichever function it happens to call.
        raise SonicError(
            f"{file}: is damaged, or holds objects that only running its code could load. "
            "Save a tensor or a state dict with torch.save."
        ) from error


def _tensors_in(content: object, file: Path) -> Iterator[tuple[str, Tensor]]:
    """A pickle can make a dictionary hold itself, or another many times over."""
    pending, count = [("", content, 0)], 0
    while pending:
        name, found, depth = pending.pop()
        if isinstance(found, Tensor):
            yield name, found.detach()
        elif isinstance(found, Mapping | list | tuple):
            if (count := count + len(found)) > _MOST_ENTRIES or depth >= _DEEPEST:
                raise SonicError(
                    f"{file}: has over {_MOST_ENTRIES:,} entries, or nests more than {_DEEPEST} "
                    "deep. Save the tensors alone."
                )
            prefix = f"{name}." if name else ""
            items = found.items() if isinstance(found, Mapping) else enumerate(found)
            pending += [(f"{prefix}{key}", one, depth + 1) for key, one in items][::-1]
