"""Builds the runtime once, and each kernel family once per instruction set.

While developing, `BBRT_BUILDS=avx2 python setup.py build_ext --inplace` builds one instruction set only.
"""

import hashlib
import os
import platform
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

# Each build becomes a folder of bbrt/kernels; bbrt/_kernels.pyx picks among them.
INSTRUCTION_SETS = {"baseline": []}
if os.environ.get("BBRT_MACHINE", platform.machine()).lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS |= {"avx2": ["-march=x86-64-v3"], "avx512": ["-march=x86-64-v4"]}
# Optional instructions, each with the one family that gains from it. These builds go in folders such as avx512_vnni.
ADDITIONS = {
    "avx2": {"vnni": ("byte_tile", "-mavxvnni")},
    "avx512": {"vnni": ("byte_tile", "-mavx512vnni"), "bf16": ("bfloat_tile", "-mavx512bf16")},
}
# For tests: bounds checks on, and AVX-512's lane count in portable code, so any CPU exercises that geometry.
CHECKED = ["-DBBRT_PORTABLE_WIDE", "-O1", "-Wno-psabi"]

FLAGS = ["-O3", "-g0", "-fwrapv", "-fno-math-errno", "-fno-strict-aliasing", "-ffp-contract=fast"]
DIRECTIVES = {
    "language_level": 3,
    "wraparound": False,
    "cdivision": True,
    "initializedcheck": False,
    "auto_pickle": False,
    "binding": False,
}
SHARED = "bbrt._cython"  # Cython's memoryview support, compiled once and not once per module
JOBS = os.cpu_count() or 1


def extension(name: str, source: Path | str, flags: list[str], depends: list[str]) -> Extension:
    return Extension(
        name,
        [str(source)],
        include_dirs=[numpy.get_include(), "bbrt/kernels"],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
        extra_compile_args=FLAGS + flags,
        depends=depends,
    )


def translate(sources: list[Path], checked: bool = False, shared: bool = False) -> list[Extension]:
    modules = [extension(".".join(source.with_suffix("").parts), source, [], []) for source in sources]
    if shared:
        modules.append(extension(SHARED, "build/cython/_cython.c", ["-O1"], []))
    return cythonize(
        modules,
        build_dir="build/cython_checked" if checked else "build/cython",
        compiler_directives=DIRECTIVES | {"boundscheck": checked},
        shared_utility_qualified_name=SHARED,
    )


def variant(family: Extension, build: str, flags: list[str]) -> Extension:
    """One family for one instruction set. The stub gives each build an object file of its own."""
    name = family.name.rpartition(".")[2]
    stub = Path("build", "stubs", build, f"{name}.c")
    if not stub.exists():
        stub.parent.mkdir(parents=True, exist_ok=True)
        stub.write_text(f'#include "{Path(os.path.relpath(family.sources[0], stub.parent)).as_posix()}"\n')
    Path("bbrt", "kernels", build).mkdir(exist_ok=True)
    return extension(f"bbrt.kernels.{build}.{name}", stub, flags, [family.sources[0], "bbrt/kernels/simd.h"])


def write_fingerprint() -> None:
    """Hashes every source that gives an op list its meaning. A .bbrt with another fingerprint is compiled again."""
    patterns = ("**/*.pyx", "**/*.pxd", "**/*.pxi", "**/*.h", "program.py", "runtime/host.py", "runtime/hosted/*.py")
    sources = sorted(source for pattern in patterns for source in Path("bbrt").glob(pattern))
    digest = hashlib.sha256(repr([(source.as_posix(), source.read_text("utf-8")) for source in sources]).encode())
    text = f'"""Written by setup.py."""\n\nFINGERPRINT = bytes.fromhex("{digest.hexdigest()[:24]}")\n'
    module = Path("bbrt/_fingerprint.py")
    if not module.exists() or module.read_text() != text:
        module.write_text(text)


def extensions() -> list[Extension]:
    families = sorted(Path("bbrt/kernels").glob("*.pyx"))
    Path("build/cython").mkdir(parents=True, exist_ok=True)
    modules = translate(sorted(set(Path("bbrt").rglob("*.pyx")) - set(families)), shared=True)
    for build in os.environ.get("BBRT_BUILDS", ",".join(INSTRUCTION_SETS)).split(","):
        flags = CHECKED if build == "checked" else INSTRUCTION_SETS[build]
        for family in translate(families, checked=build == "checked"):
            modules.append(variant(family, build, flags))
            for addition, (name, flag) in ADDITIONS.get(build, {}).items():
                if family.name == f"bbrt.kernels.{name}":
                    modules.append(variant(family, f"{build}_{addition}", [*flags, flag]))
    return modules


write_fingerprint()
setup(ext_modules=extensions(), options={"build_ext": {"parallel": JOBS}})
