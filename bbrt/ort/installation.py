"""Makes `import onnxruntime` give bbrt.ort."""

import json
import os
import sys
from typing import Any

from bbrt.errors import Error, InputError
from bbrt.loading import load
from bbrt.ort import environment
from bbrt.runtime.options import RUN_OPTIONS, compiler_options, thread_count

MODULES = ("", ".capi", ".capi.onnxruntime_pybind11_state")
REDIRECT = os.path.join(os.path.dirname(__file__), "redirect")
# All that a spawned worker inherits is sys.path, so the options travel in an entry that names no folder.
OPTIONS_ENTRY = os.path.join(REDIRECT, "options-")


def _check(options: dict[str, Any]) -> None:
    """A mistake is reported now, and not from inside some library."""
    if unknown := options.keys() - (load.__kwdefaults__ or {}).keys():
        raise InputError(f"install takes the options of bbrt.load; found {', '.join(sorted(unknown))}")
    compiler_options(**{name: value for name, value in options.items() if name not in RUN_OPTIONS})
    thread_count(options.get("threads"))


def _pass_to_workers(options: dict[str, Any]) -> None:
    sys.path[:] = [entry for entry in sys.path if not str(entry).startswith(OPTIONS_ENTRY)]
    if options:
        plain = {name: value for name, value in options.items() if name != "bind"}
        sys.path.append(OPTIONS_ENTRY + json.dumps(plain, default=int).encode().hex())


def inherited_options() -> dict[str, Any]:
    """Those that this worker's parent gave to `install`."""
    entries = [str(entry) for entry in sys.path if str(entry).startswith(OPTIONS_ENTRY)]
    return json.loads(bytes.fromhex(entries[0].removeprefix(OPTIONS_ENTRY))) if entries else {}


def install(**options: Any) -> None:
    """From now on `import onnxruntime` gives bbrt.ort, in this process and in the workers that it starts.

    Every later session is loaded with `options`, which are those of `bbrt.load`. Nothing on disk or in the environment
    changes. Calling it again replaces the options.
    """
    ours = sys.modules["bbrt.ort"]
    if sys.modules.get("onnxruntime") not in (None, ours):
        raise Error("onnxruntime is already imported; call bbrt.ort.install() before importing anything that uses it")
    _check(options)
    environment.load_options = options
    for name in MODULES:
        sys.modules[f"onnxruntime{name}"] = sys.modules[f"bbrt.ort{name}"]
    if REDIRECT not in sys.path:
        sys.path.insert(0, REDIRECT)
    _pass_to_workers(options)
