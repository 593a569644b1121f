"""Every --method, and all that the rest of the code knows about each."""

from typing import Any, NamedTuple

from pmps.baselines.coconut import Coconut
from pmps.baselines.colar import CoLaR
from pmps.baselines.cot import CoT, NoCoT
from pmps.baselines.icot import ICoT
from pmps.baselines.latent_sft import LatentSFT
from pmps.baselines.pccot import PCCoT
from pmps.baselines.sim_cot import SimCoT
from pmps.engine.objective import Ablation, PackedPMPS
from pmps.engine.reasoner import Reasoner


class Method(NamedTuple):
    model: type[Reasoner]
    takes: tuple[str, ...]  # the settings that its class gets as keywords
    defaults: dict[str, Any]  # what it changes: the PMPS paper's Appendix B first, then the method's own recipe
    beyond_gpt2: dict[str, Any] = {}  # what Appendix B changes further for the larger models
    on_tiny: dict[str, Any] = {}  # scaled to a chain of three tokens and a width of 64
    second_model: str = ""  # its class also gets a second copy of the model, trained "whole" or "alike"
    needs: str = ""  # in the data: a "solution", a "cot" that is left for the teacher, or separate "steps"
    process_loss: bool = False  # whether --proto-weight may be above 0
    fixed_shapes: bool = False  # whether --compile can replay its step as one graph


_PMPS = (
    *("latents", "projection", "teacher_weight", "distill_weight", "proto_weight", "prototypes_per_latent"),
    *("prototype_dim", "epsilon", "sinkhorn_iterations", "match_temperature", "temperature", "alpha_max"),
    *Ablation._fields,
)
_TEXT = {"proto_weight": 0.0, "latents": 0}
_LARGER_TEXT = {"batch_size": 512, "epochs": 20}

METHODS = {
    "pmps": Method(PackedPMPS, _PMPS, {}, needs="cot", process_loss=True, fixed_shapes=True),
    # PMPS's batch, not CODI's own 128, so that on GPT-2 only λ differs.
    "codi": Method(PackedPMPS, _PMPS, {"proto_weight": 0.0, "latents": 6}, needs="cot", fixed_shapes=True),
    "cot": Method(CoT, (), _TEXT | {"lr": 8e-4}, _LARGER_TEXT, needs="solution"),
    "no-cot": Method(NoCoT, (), _TEXT | {"lr": 8e-4}, _LARGER_TEXT),
    "sim-cot": Method(
        SimCoT, _PMPS, {"proto_weight": 0.0, "latents": 6, "batch_size": 128}, second_model="whole", needs="steps"
    ),
    "coconut": Method(
        Coconut,
        ("latents", "projection"),
        {"proto_weight": 0.0, "latents": 6, "projection": False, "lora_rank": 0, "batch_size": 128}
        | {"lr": 1e-4, "epochs": 20, "schedule": "constant", "clip": 0.0},
        needs="steps",
    ),
    "icot": Method(
        ICoT,
        ("epochs", "removal_rate"),
        _TEXT
        | {"lora_rank": 0, "batch_size": 32, "lr": 5e-5, "epochs": 80, "clip": 1.0}
        | {"schedule": "constant", "warmup": 0.0, "weight_decay": 0.01},
        on_tiny={"epochs": 4, "removal_rate": 1.0},
        needs="solution",
    ),
    "colar": Method(
        CoLaR,
        ("latents", "compression", "head_size", "rl_rounds", "seed"),
        {"proto_weight": 0.0, "latents": 64, "lora_all_linear": False, "batch_size": 256}
        | {"lr": 1e-4, "epochs": 50, "schedule": "constant"},
        on_tiny={"latents": 16, "head_size": 256},
        needs="solution",
    ),
    "latent-sft": Method(
        LatentSFT,
        ("latents", "compression", "lr"),
        {"proto_weight": 0.0, "latents": 128, "lora_rank": 64, "lora_alpha": 128, "batch_size": 512}
        | {"lr": 3e-4, "epochs": 80},  # 10 epochs for each of three first stages, then 50
        on_tiny={"latents": 16},
        second_model="alike",
        needs="solution",
    ),
    "pccot": Method(
        PCCoT,
        (*_PMPS, "iterations"),
        {"proto_weight": 0.0, "latents": 24, "projection": False, "batch_size": 128, "weight_decay": 0.01},
        needs="cot",
        process_loss=True,
        fixed_shapes=True,
    ),
}
