"""Fail fast when the Hugging Face Hub is out of reach. Its own clients would retry for minutes."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@functools.cache
def connection_error() -> str:
    """Why the Hub cannot be reached, or nothing if it can."""
    import huggingface_hub

    try:
        huggingface_hub.get_session().head(huggingface_hub.constants.ENDPOINT, timeout=10)
    except Exception as error:  # the HTTP client, and so its errors, differ between versions of huggingface_hub
        return f"{huggingface_hub.constants.ENDPOINT} cannot be reached: {type(error).__name__}: {error}".split("\n")[0]
    return ""


@contextmanager
def offline_unless_reachable(name: str, library_settings: Any) -> Iterator[str]:
    """While loading `name`, let a library use only its cache if there is no Hub to ask. Yields the reason, if any."""
    before = library_settings.HF_HUB_OFFLINE
    if Path(name).is_dir():
        obstacle = ""
    else:
        obstacle = "HF_HUB_OFFLINE or HF_DATASETS_OFFLINE is set" if before else connection_error()
    library_settings.HF_HUB_OFFLINE = bool(obstacle) or Path(name).is_dir()
    try:
        yield obstacle
    finally:
        library_settings.HF_HUB_OFFLINE = before
