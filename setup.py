"""Builds the runtime once, and each kernel family once per instruction set.

BBRT_BUILDS names the instruction sets to build, with commas between; "all" is the default ones and "checked".
While developing, `BBRT_BUILDS=avx2 python setup.py build_ext --inplace` rebuilds what has changed, for that one.
"""

import hashlib
import os
import re
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import Cython
import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.modified import newer_group

# Each build becomes a folder of bbrt/kernels; bbrt/_kernels.pyx picks among them.
INSTRUCTION_SETS = {"baseline": []}
if sysconfig.get_platform().endswith("x86_64"):
    INSTRUCTION_SETS |= {"avx2": ["-march=x86-64-v3"], "avx512": ["-march=x86-64-v4"]}
# Optional instructions, each with the one family that gains from it. These builds go in folders such as avx512_vnni.
ADDITIONS = {
    "avx2": {"vnni": ("byte_tile", "-mavxvnni")},
    "avx512": {"vnni": ("byte_tile", "-mavx512vnni"), "bf16": ("bfloat_tile", "-mavx512bf16")},
}
# For tests: bounds checks on, and AVX-512's lane count in portable code, so any CPU exercises that geometry.
CHECKED = ["-DBBRT_PORTABLE_WIDE", "-O1", "-Wno-psabi"]

FLAGS = ["-O3", "-g0", "-fwrapv", "-fno-math-errno", "-fno-strict-aliasing", "-ffp-contract=fast"]
# Arrays of vectors stay in registers only where their loops unroll, and GCC's own limits stop short of a tile.
FLAGS += ["--param=max-completely-peeled-insns=1000", "--param=max-completely-peel-times=24"]
DIRECTIVES = {
    "language_level": 3,
    "wraparound": False,
    "cdivision": True,
    "initializedcheck": False,
    "auto_pickle": False,
    "binding": False,
}
SHARED = "bbrt._cython"  # Cython's memoryview support, compiled once and not once per module
JOBS = min(os.cpu_count() or 1, 16)
KERNELS = Path("bbrt/kernels")
GENERATED = Path("build", f"cython-{Cython.__version__}")


class Module(Extension):
    """One binary. It compiles a stub that includes the generated C, so each build has an object file of its own."""

    def __init__(self, name: str, source: Path, flags: list[str], checked: bool = False) -> None:
        self.source, self.checked = source, checked
        self.generated = GENERATED / ("checked" if checked else "plain") / source.with_suffix(".c")
        self.stub = GENERATED / "stubs" / f"{name}.c"
        super().__init__(
            name,
            [str(self.stub)],
            include_dirs=[numpy.get_include(), str(KERNELS)],
            define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
            extra_compile_args=FLAGS + flags,
            depends=[str(self.generated), str(KERNELS / "simd.h"), "setup.py"],
        )

    def write_stub(self) -> None:
        if not self.stub.exists():
            self.stub.parent.mkdir(parents=True, exist_ok=True)
            self.stub.write_text(f'#include "../{self.generated.relative_to(GENERATED).as_posix()}"\n')


@cache
def cimported(source: Path) -> set[Path]:
    """The project's .pxd files that share a name with `source`, or with any word in its cimport statements."""
    statements = re.findall(r"^.*\bcimport\b(?: *\([^)]*\)|.*)", source.read_text("utf-8"), re.MULTILINE)
    words = {source.stem, *re.findall(r"\w+", " ".join(statements))}
    return {header for header in Path("bbrt").rglob("*.pxd") if header.stem in words}


def is_stale(module: Module) -> bool:
    """Cython's own test misses `from package cimport module`, and finds everything stale in each new environment."""
    sources = {module.source}
    while unseen := set().union(*map(cimported, sources)) - sources:
        sources |= unseen
    return newer_group([*sources, "setup.py"], module.generated)


def translate(modules: list[Module], checked: bool) -> None:
    """Generates the C that is out of date, once for all the instruction sets that share it."""
    wanted = [module for module in modules if module.checked == checked]
    stale = sorted({module.source for module in wanted if module.name != SHARED and is_stale(module)})
    extensions = [Extension(".".join(source.with_suffix("").parts), [str(source)]) for source in stale]
    extensions += [Extension(SHARED, [str(m.source)]) for m in wanted if m.name == SHARED and not m.generated.exists()]
    cythonize(
        extensions,
        build_dir=str(GENERATED / ("checked" if checked else "plain")),
        compiler_directives=DIRECTIVES | {"boundscheck": checked},
        shared_utility_qualified_name=SHARED,
        force=True,
        nthreads=JOBS,
    )


class Build(build_ext):
    def run(self) -> None:
        if self.inplace:  # for editable installs pip offers a new folder each time, where nothing is up to date
            self.build_lib = "build/inplace"
        for checked in (False, True):
            translate(self.extensions, checked)
        for module in self.extensions:
            module.write_stub()
            if self.inplace:
                Path(*module.name.split(".")[:-1]).mkdir(exist_ok=True)
            else:
                module.extra_link_args = ["-s"]  # builds in place keep their symbols, for profilers
        super().run()

    def get_source_files(self) -> list[str]:
        return []  # the C is generated, and MANIFEST.in lists what it is generated from


def chosen_builds() -> dict[str, list[str]]:
    known = INSTRUCTION_SETS | {"checked": CHECKED}
    chosen = os.environ.get("BBRT_BUILDS") or ",".join(INSTRUCTION_SETS)
    names = list(known) if chosen == "all" else chosen.split(",")
    if not set(names) <= set(known):
        raise SystemExit(f"BBRT_BUILDS is {chosen!r}, but the builds for this platform are: {', '.join(known)}")
    return {name: known[name] for name in names}


def modules() -> Iterator[Module]:
    yield Module(SHARED, Path("bbrt/_cython.c"), ["-O1"])
    families = sorted(KERNELS.glob("*.pyx"))
    for source in sorted(set(Path("bbrt").rglob("*.pyx")) - set(families)):
        yield Module(".".join(source.with_suffix("").parts), source, [])
    for build, flags in chosen_builds().items():
        for source in families:
            yield Module(f"bbrt.kernels.{build}.{source.stem}", source, flags, checked=build == "checked")
        for addition, (family, flag) in ADDITIONS.get(build, {}).items():
            yield Module(f"bbrt.kernels.{build}_{addition}.{family}", KERNELS / f"{family}.pyx", [*flags, flag])


def write_fingerprint() -> None:
    """Hashes every source that gives an op list its meaning. A .bbrt with another fingerprint is compiled again."""
    patterns = ("**/*.pyx", "**/*.pxd", "**/*.pxi", "**/*.h", "program.py", "runtime/host.py", "runtime/hosted/*.py")
    sources = sorted(source for pattern in patterns for source in Path("bbrt").glob(pattern))
    digest = hashlib.sha256(repr([(source.as_posix(), source.read_text("utf-8")) for source in sources]).encode())
    text = f'"""Written by setup.py."""\n\nFINGERPRINT = bytes.fromhex("{digest.hexdigest()[:24]}")\n'
    module = Path("bbrt/_fingerprint.py")
    if not module.exists() or module.read_text() != text:
        module.write_text(text)


if __name__ == "__main__":  # not in Cython's worker processes
    write_fingerprint()
    setup(ext_modules=list(modules()), cmdclass={"build_ext": Build}, options={"build_ext": {"parallel": JOBS}})
