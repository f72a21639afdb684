"""Makes `fork` wait until no other thread holds a lock for bbrt, which would stay locked in the child for ever.

bbrt imports its parts when it first needs them: in a load, a compile or a call. Each import holds a lock and leaves a
module half made until it ends. They are found on the threads' stacks, so no import needs marking or pays for this.
"""

import _imp
import _thread
import sys
import time
from types import FrameType

PATIENCE_SECONDS = 30  # an import that takes longer is probably waiting for the thread that forks

no_fork = _thread.RLock()  # type: ignore[attr-defined]
"""Hold it briefly, round a call of a library that has a lock of its own, such as NumPy's BLAS."""


def _is_ours(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "bbrt"


def _imports_for_bbrt(frame: FrameType | None) -> bool:
    """Whether a stack has an import of a part of bbrt, or one that bbrt began."""
    is_importing = False
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if module in ("importlib._bootstrap", "_frozen_importlib"):
            is_importing = True
            if _is_ours(frame.f_locals.get("name")):
                return True
        elif module == "bbrt" or (is_importing and _is_ours(module)):  # the package's own code only imports
            return True
        frame = frame.f_back
    return False


def before_fork() -> None:
    no_fork.acquire()
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        _imp.acquire_lock()  # no import can begin while this is held
        others = [frame for thread, frame in sys._current_frames().items() if thread != _thread.get_ident()]
        if not any(map(_imports_for_bbrt, others)) or time.monotonic() > deadline:
            return
        _imp.release_lock()
        time.sleep(0.001)


def after_fork() -> None:
    no_fork.release()
    _imp.release_lock()
