"""Makes `import onnxruntime` give bbrt.ort."""

import os
import sys

from bbrt.errors import Error

MODULES = ("", ".capi", ".capi.onnxruntime_pybind11_state")
REDIRECT = os.path.join(os.path.dirname(__file__), "redirect")


def install() -> None:
    """From now on `import onnxruntime` gives bbrt.ort, in this process and in the workers that it starts.

    Nothing on disk or in the environment changes. Calling it again does no harm.
    """
    ours = sys.modules["bbrt.ort"]
    if sys.modules.get("onnxruntime") not in (None, ours):
        raise Error("onnxruntime is already imported; call bbrt.ort.install() before importing anything that uses it")
    for name in MODULES:
        sys.modules[f"onnxruntime{name}"] = sys.modules[f"bbrt.ort{name}"]
    if REDIRECT not in sys.path:
        sys.path.insert(0, REDIRECT)
