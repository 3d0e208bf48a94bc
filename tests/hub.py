"""Pretrained models, for tests that skip where a model is neither cached nor within reach."""

from contextlib import suppress
from pathlib import Path

import pytest

DISTILGPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
)


def downloaded(name):
    """The model's folder in the hub's cache. Loading from there makes no request."""
    pytest.importorskip("transformers")
    import huggingface_hub as hub

    if missing := [file for file in _FILES if hub.try_to_load_from_cache(name, file) is None]:
        try:
            # This asks once, where a download would keep trying.
            hub.get_hf_file_metadata(hub.hf_hub_url(name, _FILES[0]), timeout=30)
            for file in missing:
                with suppress(hub.errors.RemoteEntryNotFoundError):
                    hub.hf_hub_download(name, file)
        except Exception as error:  # noqa: BLE001 (each release has its own errors for being offline)
            pytest.skip(f"needs {name} from the Hugging Face hub: {type(error).__name__}")
    return Path(hub.try_to_load_from_cache(name, _FILES[0])).parent
