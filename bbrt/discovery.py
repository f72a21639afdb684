"""Imports the files that register operators, patterns or traced functions, so that no list of them is kept."""

import importlib
import os


def import_all(package: str) -> None:
    """Without `pkgutil`, whose import a first compile would wait for."""
    for entry in sorted(os.scandir(importlib.import_module(package).__path__[0]), key=lambda entry: entry.name):
        name, extension = os.path.splitext(entry.name)
        if name.startswith("_"):
            continue
        if extension == ".py":
            importlib.import_module(f"{package}.{name}")
        elif entry.is_dir():
            import_all(f"{package}.{name}")
