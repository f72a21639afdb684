"""Users give seconds, and nodes count whole nanoseconds."""

from numbers import Real
from typing import Any

from bbrt.errors import Error, InputError

SECOND = 10**9
MAX_SECONDS = 10**9  # its nanoseconds fit an int64


def nanoseconds(what: str, seconds: Any, least: int = 0, error: type[Error] = InputError) -> int:
    is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
    if not (is_number and 0 <= seconds <= MAX_SECONDS and (count := round(float(seconds) * SECOND)) >= least):
        kind = "a positive number of seconds" if least else "a number of seconds from 0"
        raise error(f"{what} must be {kind}, up to {MAX_SECONDS:,}; found {seconds!r}")
    return count
