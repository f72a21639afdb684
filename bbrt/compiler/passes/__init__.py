"""The passes of the compiler, one per file. bbrt/compiler/__init__.py lists them in order."""
