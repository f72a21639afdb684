"""Kernels, one Cython source per family.

Each family is built once per instruction set. The choice made here decides which build a name like `tile` means, for
Python and for the families that cimport it.
"""

from bbrt import _libraries
from bbrt._cpu import choose_builds

BUILDS = choose_builds(_libraries.installed())
for build in reversed(BUILDS):
    _libraries.use(build)
for folder in _libraries.KERNEL_FOLDERS:
    _libraries.add_bare_package(f"{__name__}.{folder}")
