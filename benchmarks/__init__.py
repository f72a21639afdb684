"""Times bbrt beside ONNX Runtime and OpenVINO: `python -m benchmarks` and `python -m benchmarks.kernels`."""

import os

# Read when ONNX Runtime is imported. A benchmark should neither report usage nor run an uploader while it times.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
