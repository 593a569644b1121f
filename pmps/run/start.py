"""Where a run's settings come from: the flags, the run that it resumes, or the run that it starts from."""

from pathlib import Path
from typing import Any

from pmps.methods import METHODS
from pmps.run import folder
from pmps.settings import Settings, make_settings

# What --init-from takes from its run even when the method changes. Under the same method it takes the whole recipe.
MODEL_AND_DATA = (
    *("model", "lora_rank", "lora_alpha", "lora_dropout", "lora_all_linear", "max_length", "skip_bad_rows"),
    *("data", "valid", "test", "question_column", "steps_column", "answer_column"),
)
NEVER_INHERITED = ("out", "resume", "dry_run", "micro_batch_size", "device", "precision", "compile", "tracker")
# A flag on the left makes the inherited values on its right stale.
DEPENDENTS = {
    "data": ("valid", "test", "question_column", "steps_column", "answer_column"),
    "epochs": ("max_steps",),
    "batch_size": ("group_size",),
}


def resolve(given: dict[str, Any]) -> Settings:
    """The settings for the flags `given`. With --resume or --init-from, those left out keep that run's values."""
    if given.get("init_from"):
        given = given | {"init_from": str(Path(given["init_from"]).resolve())}
    out = Path(given.get("out") or new_settings(given).out)
    if not given.get("resume") or not ((out / "config.json").exists() or folder.has_progress(out)):
        if not given.get("dry_run"):
            folder.check_free(out)
        return new_settings(given)
    folder.check_settings(out, given)
    return folder.read_settings(out, **moved_tests(folder.read_settings(out), given) | given)


def moved_tests(saved: Settings, given: dict[str, Any]) -> dict[str, Any]:
    """A run with no --test of its own is scored on its validation file, wherever that is now."""
    return {"test": ()} if "valid" in given and saved.test == (saved.valid,) else {}


def new_settings(given: dict[str, Any]) -> Settings:
    if not given.get("init_from"):
        return make_settings(**given)
    source = Path(given["init_from"])
    saved = folder.read_settings(source)
    method = given.get("method", saved.method)
    names = [name for name in vars(saved) if name not in NEVER_INHERITED]
    if method != saved.method:
        # Methods that think in a fixed number of latents share that number. For the others it is only a cap.
        both_fixed = all("projection" in METHODS[name].takes for name in (method, saved.method))
        names = [*MODEL_AND_DATA, "latents"] if both_fixed else list(MODEL_AND_DATA)
    stale = {name for changed, dependents in DEPENDENTS.items() if changed in given for name in dependents}
    values = {name: vars(saved)[name] for name in names if name not in stale} | moved_tests(saved, given) | given
    values = {"method": method} | values
    return make_settings(**{"out": f"{make_settings(**values).out}-from-{source.name}"} | values)
