"""Finds bbrt's modules. Python's own search for them would be most of start-up.

The compiled ones are linked into a few libraries, since opening each alone would be slower still.
"""

import _imp
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, SourceFileLoader
from types import ModuleType

from bbrt._manifest import CONTENTS

ROOT = os.path.dirname(__file__)
FOLDER = f"{ROOT}{os.sep}libraries"
SUFFIX = EXTENSION_SUFFIXES[0]
PACKAGES = ("bbrt.kernels", "bbrt.loading")  # those with code that every load runs
KERNEL_FOLDERS = ("tensors", "products", "images", "sequences", "classical", "base")
_paths: dict[str, str] = {}  # of each compiled module's library


def installed() -> list[str]:
    return [name.removesuffix(SUFFIX) for name in os.listdir(FOLDER) if name.endswith(SUFFIX)]


def module_of(family: str) -> str | None:
    """A kernel's name gives its family's file, and leaves out the folder."""
    names = (f"bbrt.kernels.{folder}.{family}" for folder in KERNEL_FOLDERS)
    return next((name for name in names if name in CONTENTS["baseline"]), None)


def use(library: str) -> None:
    """From now on, the modules that `library` holds are imported from it."""
    _paths.update(dict.fromkeys(CONTENTS[library], f"{FOLDER}{os.sep}{library}{SUFFIX}"))


def _place_of(name: str) -> str:
    return ROOT + name.removeprefix("bbrt").replace(".", os.sep)


def add_bare_package(name: str) -> None:
    """Stands in for the import of a package whose `__init__.py` is only a docstring."""
    package, (parent, _, last) = ModuleType(name), name.rpartition(".")
    package.__spec__, package.__package__ = ModuleSpec(name, None, is_package=True), name
    package.__path__ = package.__spec__.submodule_search_locations = [_place_of(name)]
    setattr(sys.modules[parent], last, sys.modules.setdefault(name, package))


class LibraryLoader:
    """What `ExtensionFileLoader` comes down to."""

    create_module, exec_module = _imp.create_dynamic, _imp.exec_dynamic


class Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in _paths:
            return ModuleSpec(name, LibraryLoader, origin=_paths[name])  # type: ignore[arg-type]
        if not name.startswith("bbrt."):
            return None
        place, is_package = _place_of(name), name in PACKAGES
        source = f"{place}{os.sep}__init__.py" if is_package else f"{place}.py"
        if not os.access(source, os.R_OK):
            return None
        spec = ModuleSpec(name, SourceFileLoader(name, source), origin=source)
        spec.has_location, spec.submodule_search_locations = True, [place] if is_package else None
        return spec


use("runtime")
add_bare_package("bbrt.runtime")
sys.meta_path.insert(0, Finder())
