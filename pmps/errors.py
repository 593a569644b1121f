"""Problems that the user can fix end in one line, not a traceback."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Its message names the cause and what to change."""


def is_out_of_memory(error: Exception) -> bool:
    """CUDA, its libraries, MPS, the CPU and NumPy each have their own way to say it."""
    words = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError) or any(word in str(error) for word in words)


@contextmanager
def skipped_if_out_of_memory(what: str) -> Iterator[None]:
    """For work that a run can do without."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        print(f"Out of memory: skipped {what}")


@contextmanager
def one_line_errors(out_of_memory: str = "lower --batch-size") -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the console cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        sys.exit(f"error: out of memory: {out_of_memory}")
