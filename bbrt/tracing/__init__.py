"""From Python functions to ONNX. docs/writing-models.md is the manual.

Each operation on a `Traced` value is recorded as an ONNX node, and is lowered by the compiler at once, which gives the
type of its result or an error at the caller's line. The lowered graph itself is thrown away.
"""
