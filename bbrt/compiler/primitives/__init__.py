"""The operations that ONNX's operators are built from, one file per family."""
