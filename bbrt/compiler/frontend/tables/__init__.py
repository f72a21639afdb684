"""What `python -m scripts.generate_tables` writes, so that a first load need not import `onnx` or every operator."""
