"""PMPS as a package."""

from pathlib import Path

# The method's own files stand in the repository's root. A wheel has them in this folder, and in a
# clone this line makes the same names work: pmps.model, pmps.sinkhorn, pmps.train and so on.
if not (Path(__file__).parent / "model.py").exists():
    __path__.append(str(Path(__file__).parents[1]))
