"""Settings by model and by method. The defaults of config.Settings are the paper's GPT-2 run."""

import json
from pathlib import Path
from typing import Any, NamedTuple


class Preset(NamedTuple):
    model: str
    stated: dict[str, Any]  # what the paper gives, where it differs from GPT-2's
    assumed: dict[str, Any]  # what the paper does not give; a run prints these
    examples_per_gigabyte: float = 0  # micro-batch per GB of GPU memory; 0 keeps it at one group
    examples_anywhere: int = 0  # micro-batch that fits any device
    recompute: bool = False  # its activations would not fit otherwise


_LLAMA = {"latents": 8, "proto_weight": 0.3, "alpha_max": 6.0, "distill_weight": 20.0, "batch_size": 512, "lr": 8e-4}
_QWEN = {"latents": 6, "proto_weight": 0.5, "alpha_max": 2.0, "distill_weight": 1.0, "batch_size": 256, "lr": 8e-4}
_TINY: dict[str, Any] = {
    "data": ("toy",),
    "latents": 4,
    "lora_rank": 0,
    "batch_size": 64,
    "lr": 3e-3,
    "max_steps": 3000,
    "log_every": 50,
    "valid_every": 250,
    "device": "cpu",
    "precision": "float32",
}
_TINY_METHODS: dict[str, dict[str, Any]] = {  # scaled to a chain of three tokens and a width of 64
    "icot": {"epochs": 4, "removal_rate": 1.0},
    "colar": {"latents": 16, "head_size": 256},
    "latent-sft": {"latents": 16},
}

PRESETS = {
    "gpt2": Preset("gpt2", {}, {}, examples_per_gigabyte=3.5),
    "qwen2.5-0.5b": Preset("Qwen/Qwen2.5-0.5B-Instruct", _QWEN, {"epochs": 10}),
    "llama-3.2-1b": Preset("meta-llama/Llama-3.2-1B-Instruct", _LLAMA, {"epochs": 10}),  # CODI's 10 epochs
    # The paper gives no settings for these two, so each takes those of its smaller sibling.
    "llama-3.2-3b": Preset("meta-llama/Llama-3.2-3B-Instruct", {}, {**_LLAMA, "epochs": 10}, recompute=True),
    "qwen3-4b": Preset("Qwen/Qwen3-4B-Instruct-2507", {}, {**_QWEN, "epochs": 10}, recompute=True),
    "tiny": Preset("tiny", _TINY, {}, examples_anywhere=64),
}

# What each comparison method changes: the PMPS paper's Appendix B first, then the method's own recipe.
_PLAIN = {"proto_weight": 0.0, "latents": 0}
METHOD_DEFAULTS: dict[str, dict[str, Any]] = {
    "pmps": {},
    "codi": {"proto_weight": 0.0, "latents": 6},  # PMPS's batch, not CODI's 128, so that on GPT-2 only λ differs
    "cot": {**_PLAIN, "lr": 8e-4},
    "no-cot": {**_PLAIN, "lr": 8e-4},
    "sim-cot": {"proto_weight": 0.0, "latents": 6, "batch_size": 128},
    "coconut": {**_PLAIN, "latents": 6, "lora_rank": 0, "batch_size": 128, "lr": 1e-4, "epochs": 20}
    | {"schedule": "constant", "clip": 0.0, "projection": False},
    "icot": {**_PLAIN, "lora_rank": 0, "batch_size": 32, "lr": 5e-5, "epochs": 80, "clip": 1.0}
    | {"schedule": "constant", "warmup": 0.0, "weight_decay": 0.01},
    "colar": {**_PLAIN, "latents": 64, "batch_size": 256, "lr": 1e-4, "epochs": 50}
    | {"schedule": "constant", "lora_all_linear": False},
    "latent-sft": {**_PLAIN, "latents": 128, "lora_rank": 64, "lora_alpha": 128, "batch_size": 512, "lr": 3e-4}
    | {"epochs": 80},  # 10 epochs for each of three first stages, then 50
    "pccot": {"proto_weight": 0.0, "latents": 24, "batch_size": 128, "weight_decay": 0.01, "projection": False},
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


def preset_values(model: str, method: str) -> dict[str, Any]:
    preset = nearest_preset(model)
    values = preset.stated | preset.assumed | METHOD_DEFAULTS[method]
    values |= {"model": preset.model, "recompute": preset.recompute}
    if method in ("cot", "no-cot") and "lr" in preset.stated | preset.assumed:
        values |= {"batch_size": 512, "epochs": 20}  # Appendix B, for every model but GPT-2
    if model == "tiny":  # one batch, learning rate and budget for all: the methods' own assume a pretrained model
        values |= _TINY | {"latents": min(values["latents"], _TINY["latents"])} | _TINY_METHODS.get(method, {})
    return values
