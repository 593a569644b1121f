"""What the engine changes inside a transformers model. Every replacement computes the same function, faster."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pmps.engine.attention import LayerCache, Layout, Segment, packed_attention
from pmps.engine.dropout import Dropout


@dataclass
class Visit:
    """One pass through the layers. transformers hands it to each of them as a keyword."""

    layout: Layout
    past: list[list[list[Segment]]]  # by block, then by layer
    recompute: bool
    fused: bool
    present: list[list[list[Segment]]] = field(default_factory=list)  # by layer, then by block
    inputs: list[Tensor] = field(default_factory=list)  # transformers' own hooks for these would split compiled layers


def install_packed_layers(lm: Any) -> None:
    from transformers.activations import NewGELUActivation
    from transformers.modeling_layers import GradientCheckpointingLayer

    transformers.AttentionInterface.register("packed", packed_attention)
    lm.set_attn_implementation("packed")
    for module in list(lm.modules()):
        for name, child in module.named_children():
            if isinstance(child, NewGELUActivation):  # eight operations in Python, one kernel here
                setattr(module, name, nn.GELU(approximate="tanh"))
            elif isinstance(child, nn.Dropout):
                setattr(module, name, Dropout(child.p))
        if isinstance(module, GradientCheckpointingLayer):  # the base class of transformers' layers
            module.forward = functools.partial(visit_layer, module)
        elif hasattr(module, "lora_A"):
            module.__class__ = with_fast_forward(module.__class__)


def visit_layer(layer: nn.Module, *args: Any, visit: Visit, **kwargs: Any) -> Tensor:
    """A layer's forward. It gets its own keys and values only, so one compiled graph serves every layer."""
    index = len(visit.present)
    past = [layers[index] if layers else [] for layers in visit.past]
    # Batches with several blocks are rare, and each would need another compilation.
    run = compiled_layer() if visit.fused and len(past) == 1 else run_layer
    if visit.fused and index == 0:  # its input is a view, for which every graph would be compiled a second time
        args = (args[0].clone(), *args[1:])
    if visit.recompute:  # exact, because a pass never changes the keys and values that it was given
        run = functools.partial(checkpoint, run, use_reentrant=False)
    states, present = run(layer, visit.layout, past, args, kwargs)
    visit.present.append(present)
    visit.inputs.append(args[0])
    return states


def run_layer(
    layer: nn.Module, layout: Layout, past: list[list[Segment]], args: tuple, kwargs: dict
) -> tuple[Tensor, list[list[Segment]]]:
    cache = LayerCache(past, [])
    return type(layer).forward(layer, *args, layout=layout, layer_cache=cache, **kwargs), cache.present


@functools.cache
def compiled_layer() -> Callable:
    import torch._dynamo.config
    import torch._functorch.config

    compiled = torch.compile(run_layer, dynamic=True)

    # Inductor's backward overwrites a saved tensor once it is done with it (a "donated buffer"), even while
    # saved views of that tensor are still to be read. `attend` saves its softmax and two views of it, and
    # the values' gradient came out wrong. The limit is raised because each kind of pass is a graph of its own.
    def run(*args: Any) -> Any:
        with torch._functorch.config.patch(donated_buffer=False), torch._dynamo.config.patch(recompile_limit=32):
            return compiled(*args)

    return run


@functools.cache
def with_fast_forward(lora_class: Any) -> type:
    """A subclass, because torch.compile would compile each layer anew if each had a `forward` of its own."""
    return type("FastLora", (lora_class,), {"forward": lora_forward})


def lora_forward(layer: Any, x: Tensor) -> Tensor:
    """peft's base(x) + scale * B(A(dropout(x))), with one cast of x, and the scale and the sum inside a product."""
    flat = x.flatten(0, -2).to(layer.base_layer.weight.dtype)
    down = F.linear(layer.lora_dropout["default"](flat), layer.lora_A["default"].weight)
    result = torch.addmm(layer.base_layer(flat), down, layer.lora_B["default"].weight.T, alpha=layer.scaling["default"])
    return result.unflatten(0, x.shape[:-1])
