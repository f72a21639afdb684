"""One program on several machines. docs/roles.md is the manual.

`language` records roles, messages, timers and state in a trace, `placing` finds the role and trigger of each node, and
`partitioning` compiles each trigger to an ordinary model. Those need onnx. `part`, `node` and what they import do not.
"""
