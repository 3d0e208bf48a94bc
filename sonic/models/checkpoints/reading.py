"""Opens a checkpoint with its tensors under the model's own names. Values are read on demand."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sonic.core.errors import SonicError
from sonic.io.checkpoint import LazyTensor, open_checkpoint
from sonic.io.model_folder import MANIFEST, WEIGHTS, ModelFolder
from sonic.io.quantized.config import QuantizationConfig
from sonic.io.quantized.layers import with_quantized
from sonic.io.quantized.weight import QuantizedWeight
from sonic.io.stack import LazyStack, is_quantized
from sonic.io.tensor_names import holds_real_values
from sonic.models.checkpoints.renaming import Converter, Renamer, match_names
from sonic.models.checkpoints.saved_model import QuantizedFile, SavedLayer, open_saved_model
from sonic.models.introspection import qualified_name

StoredQuantized = QuantizedWeight | QuantizedFile
"""A quantised weight in a checkpoint. Its shape is [out, in], however the model stores it."""


@dataclass(frozen=True)
class ModelCheckpoint:
    """The tensors of a checkpoint of any format, by the names that the model has for them."""

    file: Path
    """The file of the weights, or their index or manifest."""
    where: str
    """The checkpoint's folder, for error messages."""
    config: Mapping[str, Any]
    tensors: Mapping[str, LazyTensor]
    saved: Mapping[str, SavedLayer] = field(default_factory=dict)
    """What `sonic.save` recorded of each layer, by the key of its weight."""
    data_folder: Path | None = None
    """The data folder, if `sonic.save` wrote the checkpoint."""
    stored_names: Mapping[str, str] = field(default_factory=dict)
    """The checkpoint's own name for each of `tensors` that may have been renamed."""
    quantization: QuantizationConfig | None = None
    """What its config says of the `QuantizedWeight`s among `tensors`."""

    @classmethod
    def open(
        cls,
        folder: ModelFolder,
        wanted: Iterable[str],
        rename: Renamer,
        convert: Converter | None = None,
    ) -> "ModelCheckpoint":
        """Opens a folder's weights, and matches their names to the `wanted` keys of a model."""
        where = str(folder.path)
        names = set(wanted)
        if folder.weights is None:
            raise SonicError(
                f"{where}: has no weights. Give a folder with {WEIGHTS[0]} or {WEIGHTS[1]}, "
                "or one that sonic.save wrote."
            )
        saved: dict[str, SavedLayer] = {}
        data_folder = quantization = None
        if folder.weights.name == MANIFEST:
            stored, saved, data_folder = open_saved_model(folder.weights)
            # These are the names and forms that a model had in memory, so only a prefix may differ.
            rename, convert = str, None
        else:
            quantization = QuantizationConfig.read(folder.config, folder.path)
            stored = with_quantized(open_checkpoint(folder.weights), quantization, where)
        tensors: dict[str, LazyTensor] = {}
        stored_names: dict[str, str] = {}
        for name, keys in match_names(stored, names, rename, where).items():
            sources = {key: stored[key] for key in keys}
            converted = convert(name, sources) if convert and name in names else None
            if converted is None and len(keys) > 1 and name in names:
                raise _collision_error(where, name, *keys[:2])
            if converted is None:
                converted = sources if len(keys) > 1 else {name: stored[keys[0]]}
            for new in converted:
                if new in tensors:
                    raise _collision_error(where, new, stored_names[new], keys[0])
                stored_names[new] = new if new in sources else keys[0]
            tensors |= converted
        new_names = {old: new for new, old in stored_names.items()}
        layers = {new_names.get(key, key): layer for key, layer in saved.items()}
        return cls(
            folder.weights,
            where,
            folder.config,
            tensors,
            {key: replace(layer, name=key.rpartition(".")[0]) for key, layer in layers.items()},
            data_folder,
            stored_names,
            quantization,
        )

    def stored_name(self, key: str) -> str:
        return self.stored_names.get(key, key)

    @property
    def transposed(self) -> frozenset[str]:
        """The layers that are known from the checkpoint alone to be stored as [in, out]."""
        return frozenset(one.name for one in self.saved.values() if one.transposed)

    def get(self, key: str, shape: tuple[int, ...]) -> LazyTensor:
        """Returns a stored tensor, which must exist and have this shape."""
        stored = self.tensors.get(key)
        if stored is None:
            raise self.missing(key)
        if stored.shape != shape:
            raise SonicError(
                f'{self.where}: "{key}" has shape {stored.shape}, and the model needs {shape}. '
                "Give the checkpoint of this very model."
            )
        return stored

    def quantized(self, key: str, shape: tuple[int, int]) -> StoredQuantized | None:
        """Returns a weight if it is stored quantised. It must then have this [out, in] shape."""
        stored = self.tensors.get(key)
        if not isinstance(stored, StoredQuantized):
            return None
        self.get(key, shape)
        return stored

    def stack(self, key: str, shape: tuple[int, ...], *, transposed: bool) -> LazyStack:
        """Returns a stack of experts, which must exist and have the `shape` of the model's."""
        stack = LazyStack.of(self.get(key, shape), transposed=transposed)
        for part in stack.parts:
            if not (is_quantized(part) or holds_real_values(part.dtype)):
                raise self._undescribed(key, f"is quantised: it is {part.dtype}")
        return stack

    def missing(self, key: str) -> SonicError:
        """Returns the error for a tensor that the checkpoint lacks."""
        return SonicError(
            f'{self.where}: has no tensor "{key}". Give the checkpoint of this very model. If its '
            "library makes that tensor up or converts it, load the model with the library."
        )

    def refuse_quantised(self, name: str) -> None:
        if reason := self.quantisation_of(name):
            raise self._undescribed(name, reason)

    def _undescribed(self, name: str, reason: str) -> SonicError:
        return SonicError(
            f"{self.where}: {name} {reason}, and no config says how. Give the folder with its "
            'own config.json, which has a "quantization_config".'
        )

    def quantisation_of(self, name: str) -> str | None:
        """Says how a layer's stored weight is known to be quantised, if it is."""
        signs = ("weight_scale", "weight_scale_inv", "weight_packed", "qweight", "weight.absmax")
        for sign in signs:
            if qualified_name(name, sign) in self.tensors:
                return f'is quantised: the checkpoint has its "{sign}"'
        stored = self.tensors.get(qualified_name(name, "weight"))
        if stored is not None and not holds_real_values(stored.dtype):
            return f"is quantised: its weight is {stored.dtype}"
        return None


def _collision_error(where: str, name: str, first: str, second: str) -> SonicError:
    return SonicError(
        f'{where}: "{first}" and "{second}" both stand for the model\'s "{name}". '
        "Save the checkpoint with only one of them."
    )
