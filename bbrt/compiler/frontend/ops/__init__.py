"""ONNX operators, by domain and then by family."""
