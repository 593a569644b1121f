"""Measure speed and memory. The last line printed is one JSON object with every figure.

    python experiments/speed.py --data FILE    # pretrained GPT-2 on real rows
    python experiments/speed.py --offline      # GPT-2's shape with random weights, on rows of realistic length

On a GPU it also times the paper's batch at each micro-batch size, with and without --compile,
and projects the hours of the paper's run. Each measurement has a process of its own.
"""

import contextlib
import dataclasses
import io
import itertools
import json
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import torch

from experiments.stand_ins import random_problems, save_random_gpt2
from pmps import evaluate, train
from pmps.data import sources
from pmps.data.batches import Batches, Data, MicroBatch
from pmps.data.problems import Problem
from pmps.data.tokens import Text, tokenize
from pmps.engine.hardware import choose_device, choose_precision
from pmps.engine.loading import Lora, add_lora, load_pretrained, set_precision
from pmps.engine.objective import pad_examples
from pmps.engine.rehearsal import rehearse
from pmps.errors import UserError, is_out_of_memory, one_line_errors
from pmps.flags import Parser, add_flags, positive
from pmps.methods import METHODS
from pmps.model import PMPS
from pmps.run.models import assemble, build_model
from pmps.settings import Settings, make_settings

PAPER_ROWS, PAPER_EPOCHS = 385_620, 40
PARTS = ("train", "answer", "startup", "methods", "long-row")


def isolated(function: Callable[..., dict[str, float]], *arguments: Any) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except (RuntimeError, UserError) as error:
            if not is_out_of_memory(error):
                raise
            return {"out_of_memory": True}


def seconds(work: Callable[[], Any]) -> float:
    wait = torch.accelerator.synchronize if torch.accelerator.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def host_gigabytes() -> float:
    """This process's peak. On Linux ru_maxrss would also count the parent's."""
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def time_updates(update: Callable[[MicroBatch], Any], batches: Batches, device: torch.device) -> dict[str, float]:
    """Whole updates, optimiser included, after two to warm up."""
    first, second, *timed = batches.after(0)
    update(first), update(second)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()  # finding the micro-batch has filled the card on purpose
    taken = seconds(lambda: [update(batch) for batch in timed])
    peak = torch.cuda.max_memory_reserved() / 1e9 if device.type == "cuda" else host_gigabytes()
    return {"examples_per_second": sum(len(batch.whole) for batch in timed) / taken, "peak_gb": peak}


def time_training(s: Settings, problems: list[Problem], steps: int) -> dict[str, float]:
    """train.py's update. A method with stages is timed in its last."""
    model, device = build_model(s), choose_device(s.device)
    examples = tokenize(problems[: s.batch_size * (steps + 2)], model.backbone.text)
    for stage in model.stages(examples)[-1:]:
        model.enter(stage.name)
        model.stage_data(Data(examples, []), s.seed)
    batches, update = Batches(examples, s.batch_size, s.group_size, s.seed, 1, steps + 2), train.Step(model.train(), s)
    fixed_shapes = s.compile and METHODS[s.method].fixed_shapes
    preparing = seconds(lambda: rehearse(update.gradients, batches, device.type == "cuda", fixed_shapes))
    if update.gradients.size < s.micro_batch_size:
        return {"out_of_memory": True}
    result = time_updates(lambda batch: update(batch, s.lr), batches, device)
    if device.type == "cuda":
        result |= {"micro_batch": update.gradients.size, "preparing_seconds": preparing}
    if isinstance(model, PMPS) and s.method == "pmps":
        width = statistics.mean(max(e.cot_length + len(e.answer) for e in b.whole) for b in batches.after(0))
        per_example = time_process_loss(model, s.batch_size, round(width)) / s.batch_size
        result["process_loss_share"] = per_example * result["examples_per_second"]
        result["process_loss_256x512_seconds"] = time_process_loss(model, 256, 512)
    return result


def time_plain_training(s: Settings, problems: list[Problem], steps: int) -> dict[str, float]:
    """The yardstick: model.py on the stock model, as someone who copies it would train it."""
    lm, tokenizer = load_pretrained(s.model)
    device = choose_device(s.device)
    precision = choose_precision(s.precision, device)
    model = PMPS(add_lora(lm, Lora(s.lora_rank, s.lora_alpha, s.lora_dropout)), s.latents).to(device).train()
    optimizer = train.make_optimizer(model, s.weight_decay)

    def update(batch: MicroBatch) -> None:
        tensors = {name: tensor.to(device) for name, tensor in pad_examples(batch.examples)._asdict().items()}
        with torch.autocast(device.type, precision, enabled=precision != torch.float32):
            loss = model(**tensors)["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), s.clip)
        optimizer.step()
        optimizer.zero_grad()

    examples = tokenize(problems[: s.batch_size * (steps + 2)], Text(tokenizer))
    return time_updates(update, Batches(examples, s.batch_size, s.group_size, s.seed, 1, steps + 2), device)


def time_long_row(s: Settings, problems: list[Problem], part: str) -> dict[str, float]:
    """Updates on 32 usual rows, of which one has its "question" or its "chain" drawn out to 650 tokens in all."""
    model = build_model(s).train()
    long, *rest = tokenize(problems[:32], model.backbone.text)
    filler = (long.question * 650)[: 650 - model.length(long)]
    if part == "question":
        long = long._replace(question=filler + long.question)
    elif part == "chain":
        long = long._replace(solution=filler + long.solution, cot_length=len(filler) + long.cot_length)
    update = train.Step(model, s)
    return time_updates(
        lambda batch: update(batch, s.lr), Batches([long, *rest], 32, 32, 0, 3), choose_device(s.device)
    )


def time_process_loss(model: PMPS, rows: int, width: int) -> float:
    """Forward and backward through Eq. 2 to 8 alone, a group at a time."""
    size, device = min(rows, Settings.group_size), model.bot.device
    shapes = [(size, length, model.backbone.hidden_size) for length in (model.latents, width)]
    latent_states, cot_states = (torch.randn(shape, device=device, requires_grad=True) for shape in shapes)
    mask = torch.ones(size, width, dtype=torch.bool, device=device)

    def work() -> None:
        for _ in range(rows // size):
            model.process_loss(model.assign(latent_states, cot_states, mask), mask, 2.0)["proto"].backward()

    return statistics.median(seconds(work) for _ in range(3))


def time_answers(settings: Settings, problems: list[Problem]) -> dict[str, float]:
    """evaluate.predict, in which the model picks each token as usual but then writes the true solution's instead.

    That gives an untrained model the output lengths of a trained one. CoLaR and Latent-SFT,
    which choose their own number of latents, are held to 13: the mean chain's at two tokens each.
    """
    if settings.method in ("colar", "latent-sft"):
        settings = dataclasses.replace(settings, latents=13, max_answer_tokens=2)
    model, device = assemble(settings), choose_device(settings.device)
    set_precision(model, choose_precision(settings.precision, device), training=False)
    model.to(device)
    text, scripts = model.backbone.text, {}
    for e in tokenize(problems, text):
        written = {"cot": [*e.solution, *e.answer], "icot": [text.eos, *e.answer]}
        scripts[e.question.tobytes()] = written.get(settings.method, e.answer[len(text.prompt) :])
    answer = model.answer

    def scripted(questions: list[Any]) -> Any:
        tokens = [iter(scripts[question.tobytes()]) for question in questions]

        def choose(logits: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
            return logits.argmax(dim=-1).cpu() * 0 + torch.tensor([next(tokens[row]) for row in rows])

        with mock.patch("pmps.engine.decoding.greedy", choose):
            return answer(questions)

    model.answer = scripted  # type: ignore[method-assign]
    evaluate.predict(model, problems[: evaluate.BATCH_SIZE])  # warm up
    alone = [seconds(lambda p=p: evaluate.predict(model, [p])) for p in problems[:12]]  # type: ignore[misc]
    rate = len(problems) / seconds(lambda: evaluate.predict(model, problems))
    return {"answers_per_second": rate, "latency_seconds": statistics.mean(alone)}


def time_to_first_step(arguments: list[str], launched: float) -> dict[str, float]:
    sys.stdout = sys.stderr = io.StringIO()  # this process's only output is its result
    result: dict[str, float] = {}

    def stop(*_: Any) -> None:
        result.update(seconds=time.time() - launched, host_gb=host_gigabytes())
        raise StopIteration

    with mock.patch.object(train.Step, "__call__", stop), contextlib.suppress(StopIteration):
        train.main(arguments)
    return result


def time_startup(settings: Settings, problems: list[Problem], rows: list[int], scratch: Path) -> dict[str, Any]:
    """The commands as users meet them, imports and all."""

    def command(script: str, *arguments: str) -> float:
        return seconds(
            lambda: subprocess.run([sys.executable, ROOT / script, *arguments], check=True, capture_output=True)
        )

    results: dict[str, Any] = {"help_seconds": command("train.py", "--help")}
    lines = [json.dumps({"question": p.question, "steps": p.steps, "answer": p.answer}) + "\n" for p in problems]
    flags = ["--model", settings.model, "--data", str(scratch / "rows.jsonl"), "--out", str(scratch / "run")]
    for count in [*rows, 8]:  # the last shows what the model alone needs
        with (scratch / "rows.jsonl").open("w") as file:
            file.writelines(itertools.islice(itertools.cycle(lines), count))
        results[f"first_step_{count}_rows"] = isolated(time_to_first_step, flags, time.time())
    command("train.py", *flags, "--max-steps", "1")
    ask = ["--ask", problems[0].question, "--max-answer-tokens", "2"]
    return results | {"ask_seconds": command("evaluate.py", str(scratch / "run"), *ask)}


def main(arguments: list[str] | None = None) -> None:
    parser = Parser(description="Measure training and inference speed.")
    parser.add_argument("--data", default="gsm8k-aug", metavar="NAME_OR_FILE", help="(default: %(default)s)")
    parser.add_argument("--offline", action="store_true", help="use random weights and rows instead")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:3], help="(default: the first three)")
    parser.add_argument("--batch-size", type=positive, help="(default: 16, or 64 on a GPU)")
    parser.add_argument("--steps", type=positive, help="timed updates (default: 6, or 30 on a GPU)")
    parser.add_argument("--questions", type=positive, default=128, help="to answer (default: %(default)s)")
    parser.add_argument("--rows", nargs="+", type=positive, default=[PAPER_ROWS], help="for the time to the first step")
    add_flags(parser, ["model", "precision", "device"], Settings())
    args = parser.parse_args(arguments)

    with one_line_errors(), tempfile.TemporaryDirectory() as scratch:
        given = {name: value for name, value in vars(args).items() if name in ("model", "precision", "device")}
        if args.offline:
            save_random_gpt2(Path(scratch) / "gpt2")
            given["model"] = str(Path(scratch) / "gpt2")
        device = choose_device(make_settings(**given).device)
        gpu = device.type == "cuda"
        size, steps = args.batch_size or (64 if gpu else 16), args.steps or (30 if gpu else 6)

        def settings(**changes: Any) -> Settings:
            return make_settings(**given | {"batch_size": size, "micro_batch_size": size} | changes)

        problems = random_problems(10_000) if args.offline else sources.load(args.data, "train", tally=sources.Tally())
        questions = problems[: args.questions]
        figures: dict[str, Any] = {"batch_size": size, "precision": str(choose_precision(settings().precision, device))}
        figures["device"] = torch.cuda.get_device_name() if gpu else f"{device.type}, {torch.get_num_threads()} threads"

        def report(name: str, value: Any) -> Any:
            figures[name] = json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.4g}"))
            print(f"{name}: {figures[name]}", flush=True)
            return value

        if "train" in args.parts:
            ours = report("train", isolated(time_training, settings(), problems, steps))
            plain = report("train_plain", isolated(time_plain_training, settings(), problems, steps))
            if "out_of_memory" not in ours | plain:
                report("train_speedup", ours["examples_per_second"] / plain["examples_per_second"])
            for compiled, micro in itertools.product((False, True), (0, 32, 64, 128, 256) if gpu else ()):
                paper = settings(batch_size=256, micro_batch_size=micro, compile=compiled)
                found = isolated(time_training, paper, problems, steps)
                if "examples_per_second" in found:
                    found["projected_hours"] = PAPER_ROWS * PAPER_EPOCHS / found["examples_per_second"] / 3600
                report(f"train_micro_batch_{micro or 'default'}" + ("_compiled" if compiled else ""), found)
        if "answer" in args.parts:
            latent, written = (
                report(m, isolated(time_answers, settings(method=m), questions)) for m in ("pmps", "cot")
            )
            report("latency_vs_cot", latent["latency_seconds"] / written["latency_seconds"])
        if "startup" in args.parts:
            report("startup", time_startup(settings(), problems, args.rows, Path(scratch)))
        for method in METHODS if "methods" in args.parts else ():
            found = isolated(time_training, settings(method=method), problems, steps)
            report(f"method_{method}", found | isolated(time_answers, settings(method=method), questions))
        for part in ("none", "question", "chain") if "long-row" in args.parts else ():
            report(
                f"long_row_{part}",
                isolated(time_long_row, settings(batch_size=32, micro_batch_size=32), problems, part),
            )
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
