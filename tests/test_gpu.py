"""`python -m pytest -m gpu`: what only a real card can show. It needs no network and no `datasets`."""

import pytest
import torch

from pmps import evaluate, train
from pmps.data.batches import Batches
from pmps.data.problems import Problem
from pmps.engine import packing
from pmps.engine.rehearsal import rehearse
from pmps.methods import METHODS

from helpers import PROBLEMS, close, losses, make_batch, make_model, read_json, read_lines, run_training

DEVICE = "cuda"
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")]
TOLERANCES = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.15}  # of the loss, and of the gradient's length
ROWS = [*PROBLEMS, PROBLEMS[2]]  # four whole groups
# The fused attention kernels refuse very small heads, and large random weights would magnify rounding.
SHAPE = {"hidden_size": 64, "initializer_range": 0.04}


def skip_unless_supported(precision):
    if precision == "bfloat16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this card has no bfloat16")


def loss_and_gradient(update, problems=ROWS):
    """With dropout off and a learning rate of 0."""
    update.model.eval()
    terms = update(make_batch(update.model, problems), 0.0)
    return terms["loss"].item(), update.gradients.flat.cpu().clone()


def step_on(device, architecture="gpt2", **changes):
    shape = SHAPE if architecture == "gpt2" else SHAPE | {"head_dim": 16}
    model = make_model(architecture, shape, device=device, clip=0.0, micro_batch_size=8, **changes)
    return train.Step(model, model.settings)


def assert_agree(actual, expected, tolerance):
    assert actual[0] == pytest.approx(expected[0], rel=tolerance)
    assert (actual[1] - expected[1]).norm() < tolerance * expected[1].norm()


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3"])
def test_each_precision_gives_the_cpus_loss_and_gradient(architecture, precision):
    skip_unless_supported(precision)
    actual = loss_and_gradient(step_on(DEVICE, architecture, precision=precision))
    assert_agree(actual, loss_and_gradient(step_on("cpu", architecture)), TOLERANCES[precision])


def test_a_long_row_in_its_own_block_and_recomputation_give_the_cpus_gradient(monkeypatch):
    rows = [*PROBLEMS, Problem("x" * 200, ("<<1+1=2>>", "<<2+1=3>>"), "3")]
    expected = loss_and_gradient(step_on("cpu"), rows)
    monkeypatch.setattr(packing, "SMALL_BLOCK", 0)
    assert_agree(loss_and_gradient(step_on(DEVICE, recompute=True), rows), expected, TOLERANCES["float32"])


def test_compiled_graphs_give_the_cpus_loss_and_gradient_on_batches_they_were_not_recorded_with():
    update, exact = step_on(DEVICE, compile=True, latents=4), step_on("cpu", latents=4)
    examples = make_batch(update.model, PROBLEMS * 8).examples
    batches = Batches(examples, 8, 2, 0, 4)
    update.model.train = lambda mode=True: update.model  # dropout stays off, so the layers are compiled only once
    rehearse(update.gradients, batches, measure=True, fixed_shapes=True)
    assert DEVICE != "cuda" or all(step.graph for step in update.gradients.replay.steps)
    for batch in list(batches.after(0))[:4]:
        rows = [example.problem for example in batch.examples]
        assert_agree(loss_and_gradient(update, rows), loss_and_gradient(exact, rows), TOLERANCES["float32"])


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_and_is_scored(method, folder, data, tmp_path):
    latents = ["--latents", 2] if "latents" in METHODS[method].takes else []
    flags = ["--method", method, "--device", DEVICE, "--max-steps", 8, "--valid", data, "--head-size", 8, *latents]
    out = run_training(tmp_path / "run", data, *flags, model=folder)
    assert len(losses(out)) == 8 and read_json(out / "config.json")["hardware"]["device"] == DEVICE
    on_the_card = read_lines(out / "eval/problems.jsonl")
    evaluate.main([str(out), "--device", "cpu"])
    same = [a == b for a, b in zip(on_the_card, read_lines(out / "eval/problems.jsonl"), strict=True)]
    assert sum(same) >= 5  # of 7: an untrained model has near ties


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_resumed_run_goes_on_as_it_would_have(precision, folder, data, tmp_path, monkeypatch):
    flags, real = ["--device", DEVICE, "--precision", precision, "--save-every", 1, "--lr", 1e-4], train.Step.__call__
    whole = run_training(tmp_path / "whole", data, *flags, model=folder)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(
            train.Step, "__call__", lambda u, batch, lr: exit() if batch.progress == 0.5 else real(u, batch, lr)
        )
        run_training(tmp_path / "run", data, *flags, model=folder)
    close(losses(run_training(tmp_path / "run", data, *flags, "--resume", model=folder)), losses(whole), 5e-3)


def test_a_step_that_really_runs_out_of_memory_is_done_again(capsys):
    update, rows = step_on(DEVICE, batch_size=2048, group_size=32), PROBLEMS * 292
    update.gradients.size = 2048
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    expected = loss_and_gradient(update, rows)
    allowed = (before + torch.cuda.max_memory_reserved()) / 2
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    try:
        assert_agree(loss_and_gradient(update, rows), expected, TOLERANCES["float32"])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "did this step again" in capsys.readouterr().out


def test_tiny_learns(tmp_path):
    # Far fewer steps than usual, to save time. By then the teacher has learnt the task, and the latents their chains.
    flags = f"--model tiny --device {DEVICE} --precision auto --max-steps 1500 --valid-every 0 --out {tmp_path}"
    train.main(flags.split())
    last = read_lines(tmp_path / "metrics.jsonl")[-1]
    assert last["valid_teacher_accuracy"] > 0.6 and last["valid_accuracy"] > 0.3  # chance is 0.2
    assert last["valid_proto"] < last["ln_k"] < last["valid_swapped_proto"]
