"""PMPS from Python: load a trained run, read problems and score answers. See docs/api.md."""

from pathlib import Path

# The method's own files stand in the repository's root. A wheel has them in this folder, and in a
# clone this line makes the same names work: pmps.model, pmps.sinkhorn, pmps.train and so on.
if not (Path(__file__).parent / "model.py").exists():
    __path__.append(str(Path(__file__).parents[1]))

from pmps.api import Run, is_correct, load, read
from pmps.data.problems import Problem
from pmps.data.toy import tiny_model
from pmps.errors import UserError

__all__ = ["Problem", "Run", "UserError", "is_correct", "load", "read", "tiny_model"]
