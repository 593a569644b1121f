"""Every setting, once: the dataclass is the command line, and a run saves it as config.json."""

import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from pmps.data.columns import Columns
from pmps.errors import UserError
from pmps.methods import METHODS
from pmps.presets import preset_values


def setting(default: Any, help: str, **rules: Any) -> Any:
    """Rules: `choices`; `positive`, `below` (numbers are never negative); `free` (may change on --resume)."""
    return field(default=default, metadata={"help": help, **rules})


@dataclass(frozen=True)
class Settings:
    """The defaults are the paper's GPT-2 run (Appendix B). presets.py and methods.py say what others change."""

    model: str = setting("gpt2", "`tiny`, a preset, or any causal model's Hub name or folder")
    method: str = setting("pmps", "what to train", choices=tuple(METHODS))
    out: str = setting("", "the run's folder; empty means runs/MODEL-METHOD-seedN", free=True)
    resume: bool = setting(False, "continue the run in --out", free=True)
    init_from: str = setting("", "start from this run's weights, with its settings as the defaults", free=True)
    dry_run: bool = setting(False, "report on the data and the plan, then stop without writing anything", free=True)
    seed: int = setting(0, "fixes the initial weights, the order of the data and dropout")

    # Data. A resumed run checks the contents, so the files may move.
    data: tuple[str, ...] = setting(("gsm8k-aug",), "names or files to train on", free=True)
    valid: str = setting("", "name or file to validate on; empty means a named set's own split", free=True)
    test: tuple[str, ...] = setting((), "names or files to score at the end; empty means the benchmarks", free=True)
    question_column: str = setting("", "the files' column of questions, if its name is unusual", free=True)
    steps_column: str = setting("", "the same for the chain of thought", free=True)
    answer_column: str = setting("", "the same for the answer", free=True)
    skip_bad_rows: bool = setting(False, "count and skip broken rows in training files instead of stopping", free=True)
    max_length: int = setting(1024, "longer training rows are skipped and counted", positive=True)

    # The method.
    latents: int = setting(6, "N_l, the number of latents; their maximum for methods that vary it")
    projection: bool = setting(True, "make each latent from the state before it with an MLP, not by copying it")
    prototypes_per_latent: int = setting(4, "K / N_l", positive=True)
    prototype_dim: int = setting(128, "d in Eq. 2", positive=True)
    epsilon: float = setting(0.05, "epsilon in Eq. 3", positive=True)
    sinkhorn_iterations: int = setting(3, "iterations of Eq. 3", positive=True)
    match_temperature: float = setting(0.3, "tau_m in Eq. 4", positive=True)
    temperature: float = setting(0.1, "tau in Eq. 6 and 7", positive=True)
    alpha_max: float = setting(2.0, "alpha_max in Eq. 9")
    teacher_weight: float = setting(1.0, "the weight of the teacher's cross-entropy in Eq. 1")
    distill_weight: float = setting(1.0, "the weight of L_dist in Eq. 1")
    proto_weight: float = setting(0.5, "lambda in Eq. 10")
    group_size: int = setting(32, "examples that share Sinkhorn, BatchNorm and L_dist's scale", positive=True)

    # The paper's ablations, then two other readings of its text.
    c2l: bool = setting(True, "use L_c2l, Eq. 6")
    l2c: bool = setting(True, "use L_l2c, Eq. 7")
    psa: bool = setting(True, "use the positional prior, Eq. 8")
    prototypes: bool = setting(True, "match through prototypes rather than by cosine")
    after_projection: bool = setting(False, "supervise z_1 .. z_Nl rather than h_1 .. h_Nl")
    detach_teacher: bool = setting(False, "stop the process loss's gradient at the teacher's states")

    # The optimiser.
    batch_size: int = setting(256, "examples per optimiser step, over all devices", positive=True)
    epochs: int = setting(40, "passes over the data", positive=True)
    max_steps: int = setting(0, "train for this many steps instead; the schedules follow it")
    lr: float = setting(3e-3, "peak learning rate", positive=True)
    schedule: str = setting("cosine", "learning rate after the warm-up", choices=("cosine", "constant"))
    warmup: float = setting(0.03, "fraction of the steps spent warming up", below=1)
    weight_decay: float = setting(0.1, "AdamW's weight decay")
    clip: float = setting(2.0, "largest gradient norm; 0 means no clipping")
    lora_rank: int = setting(128, "0 trains every weight instead")
    lora_alpha: int = setting(32, "LoRA's scale is this over the rank", positive=True)
    lora_dropout: float = setting(0.1, "dropout on LoRA's input", below=1)
    lora_all_linear: bool = setting(True, "adapt all attention and MLP projections, not only peft's default ones")

    # Comparison methods.
    iterations: int = setting(3, "pccot: Jacobi iterations")
    compression: int = setting(2, "colar, latent-sft: CoT tokens per latent", positive=True)
    removal_rate: float = setting(8.0, "icot: CoT tokens removed per epoch", positive=True)
    head_size: int = setting(2048, "colar: width of the latent head", positive=True)
    rl_rounds: int = setting(0, "colar: rounds of reinforcement learning after the supervised stage")

    # Decoding.
    max_answer_tokens: int = setting(64, "most tokens after 'The answer is:'", positive=True, free=True)
    max_chain_tokens: int = setting(1024, "most tokens of written reasoning", positive=True, free=True)

    # Speed, memory and records. None of these changes the objective.
    micro_batch_size: int = setting(0, "examples per pass, in whole groups; 0 finds the most that fit a GPU", free=True)
    recompute: bool = setting(False, "save memory by recomputing each layer in backward", free=True)
    compile: bool = setting(
        False, "fuse the layers with torch.compile; on a GPU, replay steps as CUDA graphs", free=True
    )
    device: str = setting("auto", "where to run", choices=("auto", "cuda", "mps", "cpu"), free=True)
    precision: str = setting(
        "auto", "of matrix products", choices=("auto", "bfloat16", "float16", "float32"), free=True
    )
    log_every: int = setting(10, "steps between lines of metrics.jsonl", positive=True, free=True)
    save_every: int = setting(
        500, "steps between checkpoints; there is also one every 15 minutes", positive=True, free=True
    )
    keep_every: int = setting(0, "also keep the weights every so many steps, in step-N/", free=True)
    valid_every: int = setting(0, "steps between validations, besides each epoch's end", free=True)
    tracker: str = setting("none", "also log to", choices=("none", "tensorboard", "wandb"), free=True)

    def columns(self) -> Columns:
        return Columns(self.question_column, self.steps_column, self.answer_column)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def make_settings(**given: Any) -> Settings:
    """Checked settings: the defaults, then the model's preset, then the method's, then `given`."""
    model, method = given.pop("model", Settings.model), given.get("method", Settings.method)
    if method not in METHODS:
        raise UserError(f"unknown --method {method}: choose from {', '.join(METHODS)}")
    values = preset_values(model, method) | given
    if "epochs" in given and "max_steps" not in given:
        values["max_steps"] = 0
    if "group_size" not in given:
        values["group_size"] = min(Settings.group_size, values.get("batch_size", Settings.batch_size))
    if not values.get("out"):
        values["out"] = f"runs/{Path(model).name}-{method}-seed{values.get('seed', Settings.seed)}"
    if model != "tiny" and (Path(model) / "config.json").is_file():  # a folder, even if named like a preset
        values["model"] = str(Path(model).resolve())
    values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
    settings = Settings(**values)
    check(settings)
    return settings


def check(s: Settings) -> None:
    for item in fields(s):
        value, rules = getattr(s, item.name), item.metadata
        if value not in rules.get("choices", [value]):
            raise UserError(f"{flag(item.name)} must be one of {', '.join(rules['choices'])}, not {value}")
        if item.type in (int, float):
            below = rules.get("below", math.inf)
            if not 0 <= value < below or (rules.get("positive") and value == 0):
                bounds = "above 0" if rules.get("positive") else "0 or more"
                bounds += f" and below {below}" if "below" in rules else ""
                raise UserError(f"{flag(item.name)} must be {bounds}, not {value}")
    in_text = "latents" not in METHODS[s.method].takes
    if in_text and s.latents:
        raise UserError(f"--method {s.method} has no latents: leave --latents out")
    if not in_text and not s.latents:
        raise UserError(f"--method {s.method} needs --latents of 1 or more; for none, use --method no-cot")
    if s.proto_weight and not METHODS[s.method].process_loss:
        raise UserError(f"--method {s.method} has no process loss: use --proto-weight with pmps or pccot")
    if s.group_size > s.batch_size:
        raise UserError(f"--group-size {s.group_size} exceeds --batch-size {s.batch_size}: lower it")
    if s.micro_batch_size % s.group_size and s.micro_batch_size < s.batch_size:
        raise UserError(
            f"--micro-batch-size {s.micro_batch_size} must be a multiple of --group-size {s.group_size}. "
            "To save memory use --recompute, or lower --group-size too, which changes the loss"
        )
    if s.model == "tiny" and s.lora_rank:
        raise UserError("--model tiny starts from random weights, so all of them must train: leave --lora-rank out")
