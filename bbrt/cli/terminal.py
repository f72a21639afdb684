"""Writing to the terminal."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

PROGRESS_SECONDS = 1.0


def printable(text: str) -> str:
    """Spells out control characters, so that a name from a model cannot move the cursor or fake a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def show(*lines: str) -> None:
    for line in lines:
        print(printable(line))


@contextmanager
def progress(activity: str) -> Iterator[None]:
    """Once work has taken a second, says so on standard error: with a running clock on a terminal, else in one line."""
    done, started = threading.Event(), time.monotonic()

    def report() -> None:
        if done.wait(PROGRESS_SECONDS):
            return
        if not sys.stderr.isatty():
            print(f"{printable(activity)}...", file=sys.stderr)
            return
        while not done.is_set():
            print(f"\r{printable(activity)}... {time.monotonic() - started:.0f} s", end="", file=sys.stderr, flush=True)
            done.wait(PROGRESS_SECONDS)
        print("\r\033[K", end="", file=sys.stderr, flush=True)

    reporter = threading.Thread(target=report)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()
