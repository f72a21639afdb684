"""NumPy's functions on traced values, each written with standard ONNX operators."""
