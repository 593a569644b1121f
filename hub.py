"""Fail fast when the Hugging Face Hub is out of reach. Its own clients would retry for minutes."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@functools.cache
def hub_is_reachable() -> bool:
    import huggingface_hub

    try:
        huggingface_hub.get_session().head(huggingface_hub.constants.ENDPOINT, timeout=10)
    except Exception:  # offline mode's error and the HTTP client's have no narrower base in common
        return False
    return True


@contextmanager
def offline_unless_reachable(name: str, library_settings: Any) -> Iterator[bool]:
    """While loading `name`, let a library use only its cache if there is no Hub to ask. Yields whether so."""
    before = library_settings.HF_HUB_OFFLINE
    library_settings.HF_HUB_OFFLINE = Path(name).is_dir() or not hub_is_reachable()
    try:
        yield library_settings.HF_HUB_OFFLINE
    finally:
        library_settings.HF_HUB_OFFLINE = before
