"""From an ONNX model to a graph of primitives. No other part of the compiler reads ONNX."""
