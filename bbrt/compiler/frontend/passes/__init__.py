"""The passes over ONNX nodes, which put each operator in the one form that lowering takes."""
