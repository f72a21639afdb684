import os

# Read when ONNX Runtime is imported. Tests use no network.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
