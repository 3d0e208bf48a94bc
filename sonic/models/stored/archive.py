"""A checkpoint as a model sees it: tensors by the model's own names, and any stored findings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sonic.core.errors import SonicError
from sonic.models.stored.manifest import SavedLayer
from sonic.models.stored.renaming import Renamer, renamed
from sonic.models.stored.reopening import open_saved
from sonic.readers.checkpoint import Block, Stored, open_checkpoint
from sonic.readers.model_folder import MANIFEST, WEIGHTS, ModelFolder


@dataclass(frozen=True)
class Archive:
    where: str
    config: Mapping[str, Any]
    tensors: Mapping[str, Stored]
    saved: Mapping[str, SavedLayer] = field(default_factory=dict)
    """By the name of the layer's weight. Only `sonic.save` leaves these."""

    @classmethod
    def open(cls, folder: ModelFolder, wanted: Iterable[str], rename: Renamer) -> "Archive":
        """`wanted` are the model's names."""
        if folder.weights is None:
            raise SonicError(
                f"{folder.path}: has no weights. Give a folder with {WEIGHTS[1]} or {WEIGHTS[0]}, "
                "or one that sonic.save wrote."
            )
        if folder.weights.name == MANIFEST:
            return cls(str(folder.path), folder.config, *open_saved(folder.weights))
        tensors = renamed(open_checkpoint(folder.weights), set(wanted), rename)
        return cls(str(folder.path), folder.config, tensors)

    @property
    def transposed(self) -> frozenset[str]:
        """The layers that are known from the checkpoint alone to be stored as [in, out]."""
        return frozenset(one.name for one in self.saved.values() if one.transposed)

    def get(self, key: str, shape: tuple[int, ...]) -> Stored:
        if (stored := self.tensors.get(key)) is None:
            raise SonicError(
                f'{self.where}: has no tensor "{key}". Give the checkpoint of this very model. If '
                "its library joins or splits tensors as it loads them, load it with that."
            )
        if stored.shape != shape:
            raise SonicError(
                f'{self.where}: "{key}" has shape {stored.shape}, and the model needs {shape}. '
                "Give the checkpoint of this very model."
            )
        return stored

    def quantisation_of(self, name: str) -> str | None:
        """Why a layer's stored weight is not its real values, if it is not."""
        prefix = f"{name}." if name else ""
        signs = ("weight_scale", "weight_scale_inv", "weight_packed", "qweight", "weight.absmax")
        if found := next((sign for sign in signs if prefix + sign in self.tensors), None):
            return f'is quantised: the checkpoint has its "{found}"'
        stored = self.tensors.get(f"{prefix}weight")
        if stored is not None and (not stored.dtype.is_floating_point or stored.dtype.itemsize < 2):
            return f"is quantised: its weight is {stored.dtype}"
        return None


def read_block(stored: Stored, block: Block, *, transposed: bool) -> Tensor:
    """Of the [out, in] matrix."""
    return stored[block[1], block[0]].T if transposed else stored[block]
