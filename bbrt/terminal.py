"""Writing to the terminal: text from models, and the progress of slow work."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TextIO

QUIET_SECONDS = 2.0  # nobody wonders about a shorter wait
TICK_SECONDS = 1.0
DEFAULT_COLUMNS = 80  # for a terminal that does not know its width
_is_announced = ContextVar("is_announced", default=False)


def printable(text: str) -> str:
    """Spells out control characters, so that a name from a model cannot move the cursor or fake a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def show(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def _terminal() -> TextIO | None:
    with suppress(AttributeError, ValueError):  # standard error may be None, a stand-in or closed
        if sys.stderr.isatty():
            return sys.stderr
    return None


def _columns(terminal: TextIO) -> int:
    try:
        return os.get_terminal_size(terminal.fileno()).columns or DEFAULT_COLUMNS
    except (AttributeError, OSError):
        return DEFAULT_COLUMNS


def _show_clock(terminal: TextIO, activity: str, done: threading.Event) -> None:
    started, line = time.monotonic(), ""
    with suppress(OSError, ValueError):  # the terminal may go away
        while not done.wait(TICK_SECONDS if line else QUIET_SECONDS):
            clock = f"... {time.monotonic() - started:.0f} s"
            line = printable(activity)[: _columns(terminal) - len(clock) - 1] + clock  # a wrapped line would repeat
            print(f"\r{line}", end="", file=terminal, flush=True)
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=terminal, flush=True)


@contextmanager
def progress(activity: str) -> Iterator[None]:
    """Shows the outermost activity and a running clock, and then erases them, if standard error is a terminal."""
    terminal = _terminal()
    if terminal is None or _is_announced.get():
        yield
        return
    done = threading.Event()
    clock = threading.Thread(target=_show_clock, args=(terminal, activity, done), daemon=True)
    with suppress(RuntimeError):  # the process may have no thread to spare
        clock.start()
    token = _is_announced.set(True)
    try:
        yield
    finally:
        _is_announced.reset(token)
        done.set()
        if clock.is_alive():
            clock.join()
