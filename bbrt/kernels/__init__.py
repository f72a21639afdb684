"""Kernels, one Cython source per family.

Each family is built once per instruction set, into a folder of that name. Putting the best folder on this package's
path makes `bbrt.kernels.tile` mean that build, for Python and for the families that cimport it.
"""

from bbrt._kernels import build_folders

__path__[:0] = build_folders(__path__[0])
