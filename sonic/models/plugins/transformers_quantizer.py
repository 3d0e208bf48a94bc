"""Lets `from_pretrained` open what `sonic.save` wrote, through transformers' quantiser registry.

transformers finds or downloads the files, and builds the model on the meta device. It is shown no
tensor to load, and Sonic then fills the model as `checkpoint=` does.
"""

import copy
import functools
import os
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from sonic.core.errors import SonicError
from sonic.io.model_folder import (
    CONFIG,
    MANIFEST,
    SAVED_METHOD,
    current_file,
    other_models,
    read_config,
)


@register_quantization_config(SAVED_METHOD)
class SonicConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Holds the `quantization_config` of a saved model."""

    def __init__(self, index: str, **_: object) -> None:
        """`index` is the path of the list of its files, from the model's folder."""
        self.quant_method = SAVED_METHOD
        self.index = index


@register_quantizer(SAVED_METHOD)
class SonicQuantizer(HfQuantizer):  # type: ignore[misc]
    """Loads one saved model, and leaves no mark of itself on it."""

    requires_calibration = False
    is_trainable = True

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def update_device_map(self, device_map: Any) -> Any:
        if isinstance(device_map, str):
            has_gpu = torch.cuda.is_available()
            device_map = {"": torch.cuda.current_device() if has_gpu else "cpu"}
        places = set((device_map or {"": "cpu"}).values())
        if "meta" in map(str, places):
            raise SonicError(
                "device_map has meta, and a packed layer must have its values. For an empty model, "
                'call from_config under torch.device("meta").'
            )
        if len(places) > 1 or "disk" in places:
            raise SonicError(
                f"device_map has {', '.join(sorted(map(str, places)))}, and from_pretrained puts "
                "a model that sonic.save wrote on one device. Name one, or split the model with "
                "sonic.optimize(model, checkpoint=...)."
            )
        (place,) = places
        self._device = (
            torch.device("cuda", place) if isinstance(place, int) else torch.device(place)
        )
        return device_map

    def update_attn_implementation(self, config: Any) -> Any:
        """Names the index only now, so that without Sonic transformers finds no weights."""
        config.transformers_weights = self.quantization_config.index
        return config

    # Older releases show the config to this method instead, before they look for the weights.
    update_tp_plan = update_attn_implementation

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str], **_: object
    ) -> None:
        from sonic.models.checkpoints.saved_model import STATS_FILE

        # transformers insists on opening one file. This one holds none of the model's tensors.
        checkpoint_files[:] = [file for file in checkpoint_files if Path(file).name == STATS_FILE]
        self._folder = Path(checkpoint_files[0]).parents[1]
        is_set = isinstance(model._keys_to_ignore_on_load_unexpected, set)
        blinds = {
            "state_dict": dict,
            "all_tied_weights_keys": {},
            "_keys_to_ignore_on_load_unexpected": {".*"} if is_set else [".*"],
            "_kernels_device": self._device,
        }
        self._blinds = list(blinds)
        self._hidden = {name: vars(model)[name] for name in blinds if name in vars(model)}
        vars(model).update(blinds)

    def postprocess_model(self, model: Any, **_: object) -> Any:
        from sonic.models.checkpoints.opening import open_into

        for name in self._blinds:
            del vars(model)[name]
        vars(model).update(self._hidden)
        del model.config.transformers_weights
        self.remove_quantization_config(model)
        # transformers has read the checkpoint's own, or has been given another.
        settings = vars(model).get("generation_config")
        open_into(model, self._folder, self._device)
        if settings is not None:
            model.generation_config = settings
        return model


_from_pretrained = PreTrainedModel.from_pretrained.__func__


@functools.wraps(_from_pretrained)
def _from_any_saved(kind: Any, pretrained_model_name_or_path: Any, *args: Any, **given: Any) -> Any:
    """Names the quantiser where the config does not: an earlier release's, or the caller's own."""
    source = pretrained_model_name_or_path
    if isinstance(source, str | os.PathLike) and given.get("quantization_config") is None:
        folder = Path(source, given.get("subfolder") or "")
        if _is_unmarked(folder, given.get("config")):
            from sonic.models.checkpoints.saved_model import STATS_FILE, read_manifest

            data = read_manifest(current_file(folder, MANIFEST)).folder
            # Nothing need be fetched, so the one file that transformers opens serves as the index.
            given["quantization_config"] = SonicConfig(f"{data}/{STATS_FILE}")
            # Without a dtype in the config, transformers would take that file's.
            if getattr(given.get("config"), "dtype", True) is None:
                given["config"] = copy.deepcopy(given["config"])
                given["config"].dtype = read_config(folder / CONFIG).get("dtype")
    return _from_pretrained(kind, source, *args, **given)


def _is_unmarked(folder: Path, config: Any) -> bool:
    """Tells whether a local folder holds only a saved model, of which its config says nothing."""
    # Unlike Path's method, this does not raise for a name too long or a folder closed to us.
    if not all(os.path.isfile(folder / name) for name in (MANIFEST, CONFIG)):  # noqa: PTH113
        return False
    settings = vars(config) if hasattr(config, "to_dict") else read_config(folder / CONFIG)
    return not (settings.get("quantization_config") or other_models(folder))


PreTrainedModel.from_pretrained = classmethod(_from_any_saved)
