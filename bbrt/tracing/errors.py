"""The error of a function that cannot be traced."""

from __future__ import annotations

import sys
import traceback

from bbrt.errors import ModelError


class TraceError(ModelError):
    """A Python function cannot be recorded. The message ends with the caller's file and line."""

    def __str__(self) -> str:
        return super().__str__() + self._place

    def __init__(self, message: str) -> None:
        super().__init__(message)
        places = (
            f" (at {frame.f_code.co_filename}:{line})"
            for frame, line in traceback.walk_stack(sys._getframe())
            if frame.f_globals.get("__name__", "").partition(".")[0] not in ("bbrt", "numpy", "contextlib")
        )
        self._place = next(places, "")
