import ast
import importlib
from pathlib import Path

from processes import run_python

import bbrt.kernels
from bbrt import _libraries


def test_packages_that_are_never_read_hold_only_a_docstring():
    folders = [path.parent for path in Path(bbrt.kernels.__file__).parent.glob("*/__init__.py")]
    assert {folder.name for folder in folders} == set(_libraries.KERNEL_FOLDERS)
    for name in ["bbrt.runtime", *(f"bbrt.kernels.{folder.name}" for folder in folders)]:
        [folder] = importlib.import_module(name).__path__
        [statement] = ast.parse(Path(folder, "__init__.py").read_text()).body
        assert isinstance(statement.value.value, str)


def test_importing_leaves_the_collector_as_it_was():
    code = """
        import gc, bbrt
        bbrt.load
        was_on = gc.isenabled()
        gc.disable()
        bbrt.Model
        print(was_on, gc.isenabled())
    """
    assert run_python(code) == "True False\n"
