"""The passes over primitives. bbrt/compiler/__init__.py lists them in order."""
