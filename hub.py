"""Whether the Hugging Face Hub answers. Its own clients retry a dead network for minutes before they say so."""

import functools


@functools.cache
def hub_is_reachable() -> bool:
    import huggingface_hub

    try:
        huggingface_hub.get_session().head(huggingface_hub.constants.ENDPOINT, timeout=10)
    except Exception:  # offline mode's error and the HTTP client's have no narrower base in common
        return False
    return True
