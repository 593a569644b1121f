"""Real processes, killed in a step and in a save, alone and under torchrun."""

import errno
import os
import socket
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from pmps import evaluate, train
from pmps.run import checkpoint

from helpers import ONE_THREAD, ROOT, close, flags, losses, read_lines, run_training, write_problems

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals")
LONG = ["--max-steps", 12, "--save-every", 4, "--latents", 2, "--lora-rank", 4, "--precision", "float32"]

# train.py, except that the last process sends itself a signal at a chosen call of a chosen function.
SABOTAGED = """
import os, sys
sys.path.insert(0, {root!r})
from pmps import train
from pmps.run import checkpoint, parallel
real, calls = {target}, []
def wrapper(*arguments):
    calls.append(1)
    if len(calls) == {call} and parallel.rank() == parallel.world() - 1:
        os.kill(os.getpid(), {signal})
    return real(*arguments)
{target} = wrapper
train.main()
"""

# train.py, except that the second process runs out of memory in its second step, after it has made a gradient.
SHORT_OF_MEMORY = """
import sys, torch
sys.path.insert(0, {root!r})
from pmps import train
from pmps.run import parallel
real = train.Step.forward_and_backward
def wrapper(update, batch):
    terms = real(update, batch)
    if parallel.rank() == 1 and batch.progress == 0.25 and len(batch.examples) > 2:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return terms
train.Step.forward_and_backward = wrapper
train.main()
"""


def sabotaged(tmp_path, target, call, number):
    (tmp_path / "sabotaged.py").write_text(
        SABOTAGED.format(root=str(ROOT), target=target, call=call, signal=int(number))
    )
    return str(tmp_path / "sabotaged.py")


def torchrun(script, arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [sys.executable, *launch, str(script), *arguments]
    return subprocess.run(command, env=ONE_THREAD | loopback, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def whole(tmp_path_factory, folder):
    root = tmp_path_factory.mktemp("whole")
    return run_training(root / "run", write_problems(root / "problems.txt"), *LONG, model=folder)


def assert_resumes_to(whole, out):
    train.main(["--resume", "--out", str(out)])
    assert losses(out) == losses(whole)
    assert (out / checkpoint.ADAPTER).read_bytes() == (whole / checkpoint.ADAPTER).read_bytes()
    assert sorted(path.name for path in out.iterdir()) == sorted(path.name for path in whole.iterdir())


@pytest.mark.parametrize(
    ("target", "call", "number", "saved", "status"),
    [
        ("train.Step.__call__", 7, 9, 4, -9),
        ("os.fsync", 3, 9, 4, -9),  # config.json, step 4, step 8
        ("train.Step.__call__", 7, 15, 7, 143),
        ("train.Step.__call__", 3, 2, 3, 130),
    ],
    ids=["SIGKILL in a step", "SIGKILL in a save", "SIGTERM", "Ctrl-C"],
)
def test_a_killed_run_resumes_to_the_same_losses(target, call, number, saved, status, whole, folder, data, tmp_path):
    out = tmp_path / "run"
    command = [sys.executable, sabotaged(tmp_path, target, call, number), *flags(out, data, *LONG, model=folder)]
    assert subprocess.run(command, env=ONE_THREAD, capture_output=True).returncode == status
    assert load_file(out / checkpoint.CHECKPOINT)["step"] == saved
    assert (out / f"{checkpoint.CHECKPOINT}.partial").exists() == (target == "os.fsync")
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    assert_resumes_to(whole, out)


def test_a_full_disk_leaves_the_previous_checkpoint_usable(whole, folder, data, tmp_path, monkeypatch, capsys):
    out = tmp_path / "run"

    def full(_):
        if (out / checkpoint.CHECKPOINT).exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="No space left"):
        patch.setattr(os, "fsync", full)
        run_training(out, data, *LONG, model=folder)
    evaluate.main([str(out), "--ask", "2+2?"])
    assert "unfinished: using its checkpoint at step 4" in capsys.readouterr().out
    assert_resumes_to(whole, out)


@pytest.mark.parametrize("method", ["pmps", pytest.param("latent-sft", marks=pytest.mark.slow)])
def test_two_processes_make_the_same_updates_as_one(method, data, tmp_path):
    # Seven rows in batches of six: three groups for two processes, then one that leaves a process idle.
    extra = ["--batch-size", 6, "--micro-batch-size", 2, "--valid", data, "--lr", 1e-4, "--method", method]
    one, two = run_training(tmp_path / "one", data, *extra, "--max-steps", 8), tmp_path / "two"
    done = torchrun(ROOT / "train.py", flags(two, data, *extra, "--max-steps", 8))
    assert done.returncode == 0 and done.stdout.count("The run is in") == 1, done.stderr
    for key in ("step", "loss", "grad_norm"):
        close(*([float(row[key]) for row in read_lines(out / "metrics.jsonl")] for out in (one, two)), 1e-4)
    close(load_file(one / checkpoint.WEIGHTS), load_file(two / checkpoint.WEIGHTS), 5e-5)
    assert {path.relative_to(one) for path in one.rglob("*")} == {path.relative_to(two) for path in two.rglob("*")}


@pytest.mark.slow
def test_one_process_of_two_runs_out_of_memory_and_repeats_its_share_alone(data, tmp_path):
    extra = ["--batch-size", 8, "--micro-batch-size", 4, "--lr", 1e-4]
    (tmp_path / "short.py").write_text(SHORT_OF_MEMORY.format(root=str(ROOT)))
    one, two = run_training(tmp_path / "one", data, *extra), tmp_path / "two"
    done = torchrun(tmp_path / "short.py", flags(two, data, *extra))
    assert done.returncode == 0 and done.stdout.count("did this step again with micro-batch 2") == 1, done.stderr
    for key in ("loss", "grad_norm"):
        close(*([row[key] for row in read_lines(out / "metrics.jsonl")] for out in (one, two)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "saved"), [(15, 7), (9, 4)])
def test_torchrun_resumes_to_the_same_losses(number, saved, folder, data, tmp_path):
    whole, out = tmp_path / "whole", tmp_path / "run"
    assert torchrun(ROOT / "train.py", flags(whole, data, *LONG, model=folder)).returncode == 0
    assert torchrun(
        sabotaged(tmp_path, "train.Step.__call__", 7, number), flags(out, data, *LONG, model=folder)
    ).returncode
    assert load_file(out / checkpoint.CHECKPOINT)["step"] == saved
    assert torchrun(ROOT / "train.py", ["--resume", "--out", str(out)]).returncode == 0
    assert losses(out) == losses(whole)
