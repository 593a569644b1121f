"""Make a Backbone: load the model, add LoRA, and set its precision and speed options.

transformers and peft take seconds to import, so they are imported when first needed.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import toy
from attention import packed_attention
from backbone import Backbone
from config import Settings
from data import Text
from dropout import Dropout
from errors import UserError
from hardware import choose_precision
from hub import offline_unless_reachable

TESTED = ("gpt2", "llama", "qwen2", "qwen3")  # any other architecture is checked as it loads


def load_backbone(settings: Settings) -> Backbone:
    lm, tokenizer = toy.tiny_model() if settings.model == "tiny" else load_pretrained(settings.model)
    return wrap(lm, tokenizer, settings)


def load_pretrained(name: str) -> tuple[Any, Any]:
    import huggingface_hub
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    try:
        with offline_unless_reachable(name, huggingface_hub.constants):
            lm = AutoModelForCausalLM.from_pretrained(name, dtype="auto", trust_remote_code=False)
            return lm, AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        if "gated" in str(error):
            raise UserError(
                f"{name} is gated: accept its licence at https://huggingface.co/{name}, then run `hf auth login`"
            ) from error
        raise UserError(
            f"cannot load --model {name}: give a causal model's name on the Hugging Face Hub, a folder, "
            f"or --model tiny, which needs no network ({str(error).splitlines()[0]})"
        ) from error


def wrap(lm: Any, tokenizer: Any, settings: Settings) -> Backbone:
    from transformers import AttentionInterface

    # --compile leaves attention alone: its cache changes shape with every pass.
    AttentionInterface.register("packed", torch.compiler.disable(packed_attention))
    if lm.config.model_type not in TESTED:
        check_architecture(lm, Text(tokenizer), settings.model)
    lm.set_attn_implementation("packed")
    if settings.recompute:  # exact, because our cache is not the one that transformers drops here
        lm.activation_checkpointing_enable({"use_reentrant": False})
    if settings.lora_rank:
        lm = add_lora(lm, settings)
    use_fast_layers(lm, settings)
    backbone = Backbone(lm, Text(tokenizer), settings.recompute)

    # Whatever is trained stays float32: bfloat16 would round small updates away. Frozen
    # matrices are stored in the precision that they are multiplied in.
    low = choose_precision(settings)
    if settings.lora_rank and low != torch.float32 and lm.get_output_embeddings().bias is None:
        backbone.head = CentredHead(lm.get_output_embeddings().weight, low)
    for parameter in lm.parameters():
        parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad or parameter.ndim < 2 else low)
    return backbone


def add_lora(lm: Any, settings: Settings) -> Any:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        lora_dropout=settings.lora_dropout,
        target_modules="all-linear" if settings.lora_all_linear else None,
        fan_in_fan_out=lm.config.model_type == "gpt2",  # its Conv1D layers store the transpose
    )
    return get_peft_model(lm, config)


def use_fast_layers(lm: nn.Module, settings: Settings) -> None:
    """Swap in layers that compute the same function faster."""
    from transformers.activations import NewGELUActivation
    from transformers.modeling_layers import GradientCheckpointingLayer

    for module in list(lm.modules()):
        for name, child in module.named_children():
            if isinstance(child, NewGELUActivation):  # eight operations in Python, one kernel here
                setattr(module, name, nn.GELU(approximate="tanh"))
            elif isinstance(child, nn.Dropout):
                setattr(module, name, Dropout(child.p))
        if hasattr(module, "cast_input_dtype_enabled"):  # peft would cast to float32, and autocast back
            module.cast_input_dtype_enabled = False  # type: ignore[assignment]
        if settings.compile and isinstance(module, GradientCheckpointingLayer):
            module.compile(dynamic=True)


class CentredHead(nn.Module):
    """A copy of the frozen output matrix that suits low precision.

    GPT-2's logits sit near -100, where bfloat16 steps by 0.5. Subtracting the mean row brings
    them near 0 and changes no probability. Rows that can never win fill the matrix up to a
    multiple of 64, which matrix units prefer to 50,257.
    """

    def __init__(self, weight: torch.Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        extra, weight = -len(weight) % 64, weight.detach().float()
        self.weight = nn.Buffer(F.pad((weight - weight.mean(dim=0)).to(dtype), (0, 0, 0, extra)))
        self.bias = nn.Buffer(F.pad(torch.zeros(len(weight), dtype=dtype), (0, extra), value=-1e9))

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return F.linear(states, self.weight, self.bias)


def merge_lora(model: nn.Module) -> None:
    """Fold LoRA into the weights, for inference. The model can no longer be trained or saved."""
    for module in list(model.modules()):
        if isinstance(module, Backbone) and module.has_lora:
            module.lm = module.lm.merge_and_unload()


@torch.no_grad()
def check_architecture(lm: Any, text: Text, name: str) -> None:
    """Refuse a model unless packed, cached passes give the logits of its own forward."""
    ids = torch.arange(1, 13).view(2, 6)
    expected = lm.float().eval()(ids).logits[:, -1].log_softmax(dim=-1)
    problem = UserError(
        f"--model {name}: its architecture, {lm.config.model_type}, computes attention or logits in a way "
        f"that this code does not support; use a model of type {', '.join(TESTED)}"
    )
    try:
        lm.set_attn_implementation("packed")
        backbone = Backbone(lm, text)
        cache = backbone(backbone.embed(ids[:, :-1])).cache
        actual = backbone.logits(backbone(backbone.embed(ids[:, -1:]), cache=cache).states[:, 0]).log_softmax(dim=-1)
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise problem from error
    if not torch.allclose(actual, expected, atol=1e-3):
        raise problem
