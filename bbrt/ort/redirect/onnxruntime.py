"""What `import onnxruntime` finds in a worker whose parent called `install`. It replaces itself with bbrt.ort."""

import sys

from bbrt.ort.installation import inherited_options, install

if __name__ == "onnxruntime":
    del sys.modules[__name__]
    install(**inherited_options())
