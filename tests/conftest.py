import os
from pathlib import Path

import pytest
import torch

from helpers import make_lm, write_problems

torch.set_num_threads(1)  # the models here are too small to gain from more


@pytest.fixture
def data(tmp_path):
    return write_problems(tmp_path / "problems.txt")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A small GPT-2, with dropout, saved as a user's model would be."""
    path = tmp_path_factory.mktemp("small-gpt2")
    for part in make_lm("gpt2"):
        part.save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def real():
    if "PMPS_DATA" not in os.environ:
        pytest.skip("set PMPS_DATA to a folder with the real data (see docs/development.md)")
    return Path(os.environ["PMPS_DATA"])
