"""Settings by model. The defaults of Settings are the paper's GPT-2 run."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from pmps.methods import METHODS


class Preset(NamedTuple):
    model: str
    stated: dict[str, Any]  # what the paper gives, where it differs from GPT-2's
    assumed: dict[str, Any]  # what the paper does not give; a run prints these


_LLAMA = {"latents": 8, "proto_weight": 0.3, "alpha_max": 6.0, "distill_weight": 20.0, "batch_size": 512, "lr": 8e-4}
_QWEN = {"latents": 6, "proto_weight": 0.5, "alpha_max": 2.0, "distill_weight": 1.0, "batch_size": 256, "lr": 8e-4}
_TINY: dict[str, Any] = {
    "data": ("toy",),
    "latents": 4,
    "lora_rank": 0,
    "batch_size": 64,
    "micro_batch_size": 64,
    "lr": 3e-3,
    "max_steps": 5000,  # with 3,000, some seeds of both pmps and codi end before they have learnt the task
    "log_every": 50,
    "valid_every": 250,
    "device": "cpu",
    "precision": "float32",
}

PRESETS = {
    "gpt2": Preset("openai-community/gpt2", {}, {}),
    "qwen2.5-0.5b": Preset("Qwen/Qwen2.5-0.5B-Instruct", _QWEN, {"epochs": 10}),
    "llama-3.2-1b": Preset("meta-llama/Llama-3.2-1B-Instruct", _LLAMA, {"epochs": 10}),  # CODI's 10 epochs
    # The paper gives no settings for these two, so each takes those of its smaller sibling.
    "llama-3.2-3b": Preset("meta-llama/Llama-3.2-3B-Instruct", {}, {**_LLAMA, "epochs": 10}),
    "qwen3-4b": Preset("Qwen/Qwen3-4B-Instruct-2507", {}, {**_QWEN, "epochs": 10}),
    "tiny": Preset("tiny", _TINY, {}),
}


def nearest_preset(model: str) -> Preset:
    """The preset for `model`, or its family's with every setting marked as assumed."""
    name = model.lower().removesuffix("-2507").removesuffix("-instruct").removeprefix("openai-community/")
    for key, preset in PRESETS.items():
        if name == key or model == preset.model:
            return preset
    config = Path(model) / "config.json"
    family = json.loads(config.read_bytes()).get("model_type", "") if config.is_file() else name
    preset = PRESETS["gpt2" if "gpt" in family else "qwen2.5-0.5b" if "qwen" in family else "llama-3.2-1b"]
    return Preset(model, {}, preset.stated | preset.assumed)


def preset_values(model: str, method_name: str) -> dict[str, Any]:
    preset, method = nearest_preset(model), METHODS[method_name]
    values = preset.stated | preset.assumed | method.defaults | {"model": preset.model}
    if "lr" in preset.stated | preset.assumed:  # every model but GPT-2
        values |= method.beyond_gpt2
    if model == "tiny":  # one batch, learning rate and budget for all: the methods' own assume a pretrained model
        values |= _TINY | {"latents": min(values["latents"], _TINY["latents"])} | method.on_tiny
    return values
