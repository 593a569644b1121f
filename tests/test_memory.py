"""Finding the micro-batch, running out of memory, float16, and GPUs that torch cannot use. Failures are injected."""

import math

import pytest
import torch

from pmps import evaluate, train
from pmps.data.batches import Batches
from pmps.engine import hardware
from pmps.engine.objective import PackedPMPS
from pmps.engine.rehearsal import rehearse
from pmps.methods import METHODS

from helpers import PROBLEMS, close, gradients, losses, make_batch, make_model, read_lines, run_training

EIGHT_ROWS = ["--batch-size", 8, "--micro-batch-size", 8]


def limit_memory(monkeypatch, fits):
    """`fits(model, batch)` decides whether a pass succeeds; a failure leaves a gradient. Returns all passes."""
    real, passes = PackedPMPS.loss, []

    def loss(model, batch):
        passes.append((len(batch.examples), model.backbone.recompute))
        terms = real(model, batch)
        if not fits(model, batch):
            terms["loss"].backward()
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB")
        return terms

    monkeypatch.setattr(PackedPMPS, "loss", loss)
    return passes


@pytest.mark.parametrize(("room", "size", "recompute"), [(16, 16, False), (7, 6, False), (3, 2, False), (1, 2, True)])
def test_the_micro_batch_is_the_largest_that_fits_and_recomputation_comes_last(room, size, recompute, monkeypatch):
    model = make_model(batch_size=16, micro_batch_size=16)
    limit_memory(monkeypatch, lambda model, batch: len(batch.examples) <= room * (2 if model.backbone.recompute else 1))
    found = train.Step(model, model.settings).gradients
    batches = Batches(make_batch(model, PROBLEMS * 3).examples, 16, 2, 0, 1)
    rehearse(found, batches, measure=True, fixed_shapes=False)
    assert (found.size, model.backbone.recompute) == (size, recompute)


def test_a_step_that_runs_out_of_memory_is_done_again_smaller_to_the_same_loss(data, tmp_path, monkeypatch, capsys):
    expected = losses(run_training(tmp_path / "roomy", data, *EIGHT_ROWS))
    passes = limit_memory(monkeypatch, lambda model, batch: batch.progress != 0.25 or model.backbone.recompute)
    close(losses(run_training(tmp_path / "tight", data, *EIGHT_ROWS)), expected)
    failed, retried = [(7, False), (4, False), (2, False)], [(2, True)] * 3 + [(1, True)]
    assert passes == [(7, False), *failed, *retried, (7, False), (7, False)]
    assert capsys.readouterr().out.count("did this step again with micro-batch 2 and recomputation") == 1


def test_a_size_that_keeps_failing_is_given_up(data, tmp_path, monkeypatch):
    passes = limit_memory(monkeypatch, lambda model, batch: len(batch.examples) <= 4)
    run_training(tmp_path / "run", data, *EIGHT_ROWS, "--max-steps", 6)
    assert [rows for rows, _ in passes] == [7, 4, 3] * 3 + [4, 3] * 3


def test_if_nothing_fits_the_advice_works(data, tmp_path, monkeypatch):
    limit_memory(monkeypatch, lambda model, batch: len(batch.examples) <= 1)
    with pytest.raises(SystemExit, match="even one group of 2 rows does not fit.*lower --group-size"):
        run_training(tmp_path / "run", data)
    assert len(losses(run_training(tmp_path / "other", data, "--group-size", 1))) == 4


def test_a_validation_that_runs_out_of_memory_does_not_end_the_run(data, tmp_path, monkeypatch, capsys):
    def failing(model, *_):
        model.eval()
        raise MemoryError

    monkeypatch.setattr(train, "measure_health", failing)
    passes = limit_memory(monkeypatch, lambda model, batch: model.training)
    assert len(losses(run_training(tmp_path / "run", data, "--valid", data))) == len(passes) == 4
    assert capsys.readouterr().out.count("skipped this validation") == 2


@pytest.mark.parametrize("method", METHODS)
def test_the_float16_gradient_is_float32s(method, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)  # CoLaR's noise
    found = []
    for precision in ("float32", "float16"):
        latents = 4 if "latents" in METHODS[method].takes else 0
        model = make_model(method=method, latents=latents, head_size=8, precision=precision, clip=0.0)
        if method == "latent-sft":
            model.enter("both")
        terms = train.Step(model, model.settings)(make_batch(model), 0.0)
        found.append(torch.cat([gradient.flatten() for gradient in gradients(model).values()]))
    assert terms["loss_scale"] == 1024 and (found[1] - found[0]).norm() < 0.03 * found[0].norm()


def test_float16_skips_a_step_that_overflows_and_resumes_with_its_scale(data, tmp_path, monkeypatch):
    real, half = train.Step.__call__, ["--precision", "float16", "--save-every", 1]

    def overflowing(update, batch, lr):
        if batch.progress == stop:
            raise KeyboardInterrupt
        hook = update.model.bot.register_hook(lambda gradient: gradient * (math.inf if batch.progress == 0.25 else 1))
        try:
            return real(update, batch, lr)
        finally:
            hook.remove()

    monkeypatch.setattr(train.Step, "__call__", overflowing)
    stop = 0.75
    with pytest.raises(SystemExit, match="130"):
        run_training(tmp_path / "run", data, *half)
    stop = None
    rows = read_lines(run_training(tmp_path / "run", data, *half, "--resume") / "metrics.jsonl")
    assert [(row["loss_scale"], "grad_norm" in row) for row in rows] == [
        (1024, True),
        (512, False),
        (512, True),
        (512, True),
    ]


@pytest.mark.parametrize(("stored", "merged"), [(torch.float32, True), (torch.bfloat16, False)])
def test_lora_is_never_merged_into_low_precision_weights(stored, merged, folder, data, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoModelForCausalLM.from_pretrained(folder, dtype=stored).save_pretrained(tmp_path / "model")
    AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "model")
    out = run_training(tmp_path / "run", data, "--recompute", "--precision", "bfloat16", model=tmp_path / "model")
    assert evaluate.load_model(out).backbone.table.dtype == torch.float32
    low = evaluate.load_model(out, precision="bfloat16")
    assert low.backbone.has_lora != merged and len(evaluate.generate(low, ["2+2?"])) == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
def test_a_gpu_that_torch_cannot_use_stops_the_run(data, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware, "has_nvidia_gpu", lambda: True)
    with pytest.raises(SystemExit, match=r"has a GPU, but torch .* cannot use it \(.*(CUDA|NVIDIA).*--device cpu"):
        run_training(tmp_path / "run", data, "--device", "auto")
    assert len(losses(run_training(tmp_path / "run", data, "--device", "cpu"))) == 4


def test_a_card_without_bfloat16_gets_a_hint_and_every_run_a_projection(data, tmp_path, monkeypatch, capsys):
    for card, gains in ((7, 5), True), ((8, 0), False), ((6, 1), False):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, card=card: card)
        assert hardware.gains_from_float16(torch.device("cuda")) == gains
    monkeypatch.setattr("pmps.run.report.gains_from_float16", lambda _: True)
    run_training(tmp_path / "run", data, "--precision", "auto")
    printed = capsys.readouterr().out
    assert "--precision float16 should be" in printed and printed.count("At this speed the remaining 2 steps take") == 1
