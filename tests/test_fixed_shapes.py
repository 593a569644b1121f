"""--compile's fixed shapes, as far as a CPU can show that a CUDA graph of them is right."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from pmps import train
from pmps.data.batches import Batches
from pmps.data.problems import Problem
from pmps.engine import layers
from pmps.engine.gradients import Gradients
from pmps.engine.rehearsal import check_compiled
from pmps.engine.replay import FixedStep, Replay, Shape, choose_shapes, shape_of, widened

import reference
from helpers import (
    PROBLEMS,
    backward_of,
    close,
    gradients,
    losses,
    make_batch,
    make_model,
    run_training,
    terms_and_gradients,
    without_autocast,
)

FIRST, SECOND = PROBLEMS[:6], PROBLEMS[:0:-1]  # three groups each, so they go through vmap
ROOMY = Shape(widths=(64, 24, 48), tokens=(170, 110, 190))


def fixed_step(model):
    return FixedStep(model, backward_of(model), make_batch(model, FIRST), ROOMY, None)


def load(step, problems, progress=0.3):
    """Put a batch in the step's inputs, and return it."""
    batch = make_batch(step.model, problems)
    batch.progress = progress
    assert ROOMY.holds(shape_of(batch.examples))
    for name, tensor in widened(step.model.tensors(batch), ROOMY).items():
        step.inputs[name].copy_(tensor)
    return batch


@pytest.mark.parametrize(
    ("architecture", "method"), [("gpt2", "pmps"), ("llama", "pmps"), ("qwen3", "codi"), ("gpt2", "pccot")]
)
def test_the_fixed_shape_step_equals_the_reference(architecture, method):
    model = make_model(architecture, method=method).double()
    batch = make_batch(model, SECOND)
    expected = reference.step_terms(model, batch.examples, 0.3, first_level=int(method == "pccot"))
    expected["loss"].backward()
    expected_gradients, step = gradients(model), fixed_step(model)
    terms = Gradients(model, step, 6).compute(batch)
    close(({name: terms[name] for name in expected}, gradients(model)), (expected, expected_gradients))


@pytest.mark.parametrize(("architecture", "method"), [("gpt2", "pmps"), ("llama", "pccot")])
def test_traced_on_one_batch_it_replays_exactly_on_another(architecture, method):
    model = make_model(architecture, method=method, iterations=1, latents=2)
    step, parameters = fixed_step(model), [p for p in model.parameters() if p.requires_grad]

    def forward_and_backward(inputs):
        model.backbone.budgets, step.budgets.used = step.budgets, 0
        step.batch.tensors = inputs
        terms = model.loss(step.batch)
        return terms, torch.autograd.grad(terms["loss"], parameters, materialize_grads=True)

    load(step, FIRST)
    first = forward_and_backward(step.inputs)
    traced = make_fx(forward_and_backward, _allow_non_fake_inputs=True)(step.inputs)  # the kernels, with no Python
    load(step, SECOND, progress=0.8)
    replayed = traced(step.inputs)
    close(replayed, forward_and_backward(step.inputs), 0)
    assert all(replayed[0][name] != first[0][name] for name in ("ce_student", "ce_teacher", "distill"))


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_a_fixed_step_neither_reads_the_device_nor_copies_to_it(architecture, monkeypatch):
    # Either would break a CUDA graph. On the meta device a read raises, and a tensor from the host stands out.
    model = make_model(architecture).train()
    step = fixed_step(model)
    model.zero_grad()
    model.to("meta")
    step.batch.tensors = {name: tensor.to("meta") for name, tensor in step.inputs.items()}
    without_autocast(monkeypatch)
    from_host = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            tensors = [x for x in torch.utils._pytree.tree_leaves(args) if isinstance(x, torch.Tensor)]
            if any(x.is_cpu and x.ndim for x in tensors):  # a Python number also arrives as a tensor on the host
                from_host.append(operation)
            return operation(*args, **kwargs or {})

    with Watch():
        terms = step.run()
    assert from_host == [] and all(value.is_meta for value in terms.values())


def test_a_batch_that_fits_no_shape_runs_eagerly_and_whole(monkeypatch):
    model, fixed = make_model(), []
    real = FixedStep.__call__
    monkeypatch.setattr(FixedStep, "__call__", lambda step, batch: fixed.append(step.shape) or real(step, batch))
    snug = shape_of(make_batch(model, FIRST).examples)
    replay = Replay(model, backward_of(model), make_batch(model, FIRST), [snug, ROOMY])
    wide, full = Problem("x" * 65, (), "1"), Problem("x" * 60, (), "1")
    one_more = [PROBLEMS[0], PROBLEMS[1]._replace(question=PROBLEMS[1].question + "?"), *PROBLEMS[2:6]]
    for problems, shapes in (
        (FIRST, [snug]),
        (one_more, [ROOMY]),
        ([wide, *FIRST[1:]], []),
        ([full] * 6, []),
        (FIRST[:4], []),
    ):
        batch = make_batch(model, problems)
        fixed.clear()
        close((Gradients(model, replay, 6).compute(batch), gradients(model)), terms_and_gradients(model, batch))
        assert fixed == shapes


def test_a_rare_long_row_does_not_widen_the_shapes():
    examples = make_batch(make_model(), PROBLEMS * 30 + [Problem("x" * 200, (), "1")]).examples
    shapes = choose_shapes(Batches(examples, 8, 2, 0, 4).after(0))
    assert len(shapes) <= 3 and shapes[-1].widths[0] < 60 and all(map(shapes[-1].holds, shapes))


def test_compile_stops_if_its_gradient_is_wrong(data, tmp_path, monkeypatch):
    def compiled(error):
        def run(layer, layout, past, args, kwargs):
            states = args[0] + error * (args[0] - args[0].detach())  # the same value, and another gradient
            return layers.run_layer(layer, layout, past, (states, *args[1:]), kwargs)

        return lambda: run

    expected = losses(run_training(tmp_path / "eager", data))
    monkeypatch.setattr(layers, "compiled_layer", compiled(0))
    close(losses(run_training(tmp_path / "right", data, "--compile")), expected)
    monkeypatch.setattr(layers, "compiled_layer", compiled(0.02))
    with pytest.raises(SystemExit, match="gradient differs from the eager one"):
        run_training(tmp_path / "wrong", data, "--compile")


@pytest.mark.slow
def test_the_fixed_shape_step_compiles_as_one_graph():
    model = make_model(latents=2)
    step = fixed_step(model)
    expected = terms_and_gradients(model, load(step, SECOND))
    model.backbone.budgets, step.budgets.used = step.budgets, 0
    terms = torch.compile(model.loss, fullgraph=True, dynamic=False, backend="aot_eager")(step.batch)
    terms["loss"].backward()
    close((terms, gradients(model)), expected)


@pytest.mark.slow
def test_layers_fused_by_inductor_give_the_same_step():
    # With attention inside, and three latent passes: the third is where inductor's donated buffers went wrong.
    model = make_model(latents=4, compile=True)
    batch, update = make_batch(model, SECOND), train.Step(model, model.settings)
    counters = torch._dynamo.utils.counters
    counters.clear()
    check_compiled(update.gradients, batch, fixed_shapes=True)
    assert 0 < counters["stats"]["unique_graphs"] <= 8 and not counters["graph_break"]
    close(gradients(model), terms_and_gradients(make_model(latents=4), batch)[1], 1e-4)
