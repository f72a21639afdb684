"""Finds the compiled modules. They are linked into a few libraries, since opening each alone would slow start-up."""

import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, ModuleSpec

from bbrt import _forks as _forks  # before any import that it would have to wait for
from bbrt._manifest import CONTENTS

FOLDER = os.path.join(os.path.dirname(__file__), "libraries")
SUFFIX = EXTENSION_SUFFIXES[0]
_paths: dict[str, str] = {}  # by module


def installed() -> list[str]:
    return [name.removesuffix(SUFFIX) for name in os.listdir(FOLDER) if name.endswith(SUFFIX)]


def module_of(family: str) -> str | None:
    """A kernel's name gives its family's file, and leaves out the folder."""
    return next((name for name in CONTENTS["baseline"] if name.endswith(f".{family}")), None)


def use(library: str) -> None:
    """From now on, the modules that `library` holds are imported from it."""
    _paths.update(dict.fromkeys(CONTENTS[library], os.path.join(FOLDER, library + SUFFIX)))


class Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _paths:
            return None
        return ModuleSpec(name, ExtensionFileLoader(name, _paths[name]), origin=_paths[name])


use("runtime")
sys.meta_path.insert(0, Finder())
