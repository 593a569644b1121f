"""Make a PackedBackbone: load the model, add LoRA, and set its precision.

transformers' models and peft take seconds to import, so they are imported when first needed.
"""

import hashlib
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from pmps.data import toy
from pmps.engine.backbone import PackedBackbone, backbones
from pmps.engine.cross_entropy import FrozenOutput
from pmps.errors import UserError
from pmps.hub import offline_unless_reachable

TESTED = ("gpt2", "llama", "qwen2", "qwen3")  # any other architecture is checked as it loads


class Lora(NamedTuple):
    rank: int  # 0 trains every weight instead
    alpha: int = 32
    dropout: float = 0.1
    all_linear: bool = True


def load_backbone(name: str, lora: Lora) -> PackedBackbone:
    lm, tokenizer = toy.tiny_model() if name == "tiny" else load_pretrained(name)
    frozen = fingerprint(lm) if lora.rank else ""
    lm = add_lora(lm, lora)
    backbone = (
        PackedBackbone(lm, tokenizer) if lm.config.model_type in TESTED else checked_backbone(lm, tokenizer, name)
    )
    backbone.fingerprint = frozen
    return backbone


def fingerprint(lm: nn.Module) -> str:
    """From the first values of every tensor, rounded so that a copy saved in bfloat16 gives the same."""
    samples = sorted(str(p.detach().flatten()[:16].bfloat16().tolist()) for p in lm.parameters())
    return hashlib.sha256("".join(samples).encode()).hexdigest()


def load_pretrained(name: str) -> tuple[Any, Any]:
    import huggingface_hub

    transformers.utils.logging.disable_progress_bar()
    with offline_unless_reachable(name, huggingface_hub.constants) as obstacle:
        try:
            lm = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="auto", trust_remote_code=False)
            return lm, transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            if "gated" in str(error):
                raise UserError(
                    f"{name} is gated: accept its licence at https://huggingface.co/{name}, then run `hf auth login`"
                ) from error
            raise UserError(
                f"cannot load --model {name}: give a causal model's name on the Hugging Face Hub, a folder, "
                f"or --model tiny, which needs no network ({obstacle or str(error).splitlines()[0]})"
            ) from error


def add_lora(lm: Any, lora: Lora) -> Any:
    if not lora.rank:
        return lm
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules="all-linear" if lora.all_linear else None,
        fan_in_fan_out=lm.config.model_type == "gpt2",  # its Conv1D layers store the transpose
    )
    return get_peft_model(lm, config)


def set_precision(model: nn.Module, precision: torch.dtype, training: bool = True) -> None:
    """Store each weight in the type that it is used in. A model set up for inference cannot be trained or saved."""
    for backbone in backbones(model):
        backbone.precision = precision
        output = backbone.lm.get_output_embeddings()
        if (training or precision != torch.float32) and not output.weight.requires_grad and output.bias is None:
            backbone.frozen_output = FrozenOutput(output.weight, precision)
        # Merging LoRA saves time at inference, but into bfloat16 weights it would round much of the update away.
        if not training and backbone.has_lora and torch.float32 in (precision, backbone.table.dtype):
            backbone.lm = backbone.lm.float().merge_and_unload()
        # Whatever is trained stays float32 for the same reason, and so do the norms, which see the residual stream.
        for module in backbone.lm.modules():
            own = list(module.parameters(recurse=False))
            frozen_matrix = any(parameter.ndim > 1 and not parameter.requires_grad for parameter in own)
            for parameter in own:
                parameter.data = parameter.data.to(precision if frozen_matrix else torch.float32)


@torch.no_grad()
def checked_backbone(lm: Any, tokenizer: Any, name: str) -> PackedBackbone:
    """Refuse a model unless packed, cached passes give the logits of its own forward."""
    ids = torch.arange(1, 13).view(2, 6)
    expected = lm.float().eval()(ids).logits[:, -1].log_softmax(dim=-1)
    problem = UserError(
        f"--model {name}: its architecture, {lm.config.model_type}, computes attention or logits in a way "
        f"that this code does not support; use a model of type {', '.join(TESTED)}"
    )
    try:
        backbone = PackedBackbone(lm, tokenizer).eval()
        past = backbone.read(backbone.embed(ids[:, :-1])).past
        actual = backbone.logits(backbone.read(backbone.embed(ids[:, -1:]), past=past).levels[-1][:, 0])
    except (TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
        raise problem from error
    if not torch.allclose(actual.log_softmax(dim=-1), expected, atol=1e-3):
        raise problem
    return backbone
