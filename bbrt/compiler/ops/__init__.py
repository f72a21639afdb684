"""ONNX operators, one file per family. Every module here is imported when the first model is compiled."""
