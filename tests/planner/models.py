import json

import sonic

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_hidden_layers": 80,
    "vocab_size": 32000,
}


def folder_with(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def llama(folder, sparsity="2:4", **changes):
    return sonic.Workload.from_model(folder_with(folder, LLAMA_70B | changes), sparsity=sparsity)
