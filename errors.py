"""Problems that the user can fix end in one line, not a traceback."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Its message names the cause and what to change."""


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
    except RuntimeError as error:  # CUDA, MPS and the CPU each have their own words for it
        if not any(words in str(error) for words in ("out of memory", "can't allocate memory")):
            raise
        sys.exit(f"error: out of memory: {out_of_memory}")
