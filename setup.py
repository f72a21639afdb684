"""Builds the runtime once, and each kernel family once per instruction set.

BBRT_BUILDS names the instruction sets to build, with commas between; "all" is the default ones and "checked".
While developing, `BBRT_BUILDS=avx2 python setup.py build_ext --inplace` rebuilds what has changed, for that one.
"""

import hashlib
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import Cython
import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.modified import newer_group

# Each build becomes a library; bbrt/_cpu.pyx picks among them.
INSTRUCTION_SETS = {"baseline": []}
if sysconfig.get_platform().endswith("x86_64"):
    INSTRUCTION_SETS |= {"avx2": ["-march=x86-64-v3"], "avx512": ["-march=x86-64-v4"]}
# Optional instructions, each with the one family that gains from it. Their libraries have names like avx512_vnni.
ADDITIONS = {
    "avx2": {"vnni": ("byte_tile", "-mavxvnni")},
    "avx512": {"vnni": ("byte_tile", "-mavx512vnni"), "bf16": ("bfloat_tile", "-mavx512bf16")},
}
# For tests: bounds checks on, and AVX-512's lane count in portable code, so any CPU exercises that geometry.
BUILDS = INSTRUCTION_SETS | {"checked": ["-DBBRT_PORTABLE_WIDE", "-O1", "-Wno-psabi"]}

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
VECTORS = KERNELS / "base" / "simd.h"
GENERATED = Path("build", f"cython-{Cython.__version__}")


class Module(NamedTuple):
    source: Path
    checked: bool = False

    @property
    def name(self) -> str:
        return ".".join(self.source.with_suffix("").parts)

    @property
    def generated(self) -> Path:
        return GENERATED / ("checked" if self.checked else "plain") / self.source.with_suffix(".c")


class Library(Extension):
    """Many modules in one binary, where bbrt/_libraries.py finds them."""

    def __init__(self, build: str, modules: list[Module], flags: list[str]) -> None:
        super().__init__(f"bbrt.libraries.{build}", [])
        self.build, self.modules, self.flags = build, modules, flags


@cache
def cimported(source: Path) -> set[Path]:
    """The project's .pxd files that share a name with `source`, or with any word in its cimport statements."""
    statements = re.findall(r"^.*\bcimport\b(?: *\([^)]*\)|.*)", source.read_text("utf-8"), re.MULTILINE)
    words = {source.stem, *re.findall(r"\w+", " ".join(statements))}
    return {header for header in Path("bbrt").rglob("*.pxd") if header.stem in words}


def is_stale(module: Module) -> bool:
    """Cython's own test misses `from package cimport module`, and finds everything stale in each new environment."""
    if module.name == SHARED:
        return not module.generated.exists()
    sources = {module.source}
    while unseen := set().union(*map(cimported, sources)) - sources:
        sources |= unseen
    return newer_group([*sources, "setup.py"], module.generated)


def translate(modules: set[Module], checked: bool) -> None:
    """Generates the C that is out of date, once for all the instruction sets that share it."""
    stale = sorted(module for module in modules if module.checked == checked and is_stale(module))
    cythonize(
        [Extension(module.name, [str(module.source)]) for module in stale],
        build_dir=str(GENERATED / ("checked" if checked else "plain")),
        compiler_directives=DIRECTIVES | {"boundscheck": checked},
        shared_utility_qualified_name=SHARED,
        force=True,
        nthreads=JOBS,
    )


class Build(build_ext):
    def run(self) -> None:
        self.keeps_symbols = self.inplace  # for profilers
        if self.inplace:  # for editable installs pip offers new folders each time, where nothing is up to date
            self.build_lib, self.build_temp = "build/inplace", f"build/objects-{sysconfig.get_config_var('SOABI')}"
            Path("bbrt/libraries").mkdir(exist_ok=True)
        for checked in (False, True):
            translate({module for library in self.extensions for module in library.modules}, checked)
        super().run()

    def build_extensions(self) -> None:
        """Setuptools would compile a library's modules one by one, and all of them after any change."""
        with ThreadPoolExecutor(JOBS) as pool:
            started = [pool.map(partial(self.compile, library), library.modules) for library in self.extensions]
            for library, objects in zip(self.extensions, started):
                library.depends = library.extra_objects = list(objects)
                library.extra_link_args = [] if self.keeps_symbols else ["-s"]
        super().build_extensions()

    def compile(self, library: Library, module: Module) -> str:
        source, folder = str(module.generated), os.path.join(self.build_temp, library.build)
        [result] = self.compiler.object_filenames([source], output_dir=folder)
        if self.force or newer_group([source, VECTORS, "setup.py"], result):
            self.compiler.compile(
                [source],
                output_dir=folder,
                macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
                include_dirs=[numpy.get_include(), str(VECTORS.parent)],
                extra_postargs=FLAGS + (["-O1"] if module.name == SHARED else library.flags),
            )
        return result

    def get_source_files(self) -> list[str]:
        return []  # the C is generated, and MANIFEST.in lists what it is generated from


def libraries(builds: Iterable[str]) -> Iterator[Library]:
    families = sorted(KERNELS.rglob("*.pyx"))
    runtime = [Path("bbrt/_cython.c"), *sorted(set(Path("bbrt").rglob("*.pyx")) - set(families))]
    yield Library("runtime", [Module(source) for source in runtime], [])
    for build in builds:
        yield Library(build, [Module(source, checked=build == "checked") for source in families], BUILDS[build])
        for addition, (family, flag) in ADDITIONS.get(build, {}).items():
            yield Library(
                f"{build}_{addition}", [Module(KERNELS / "products" / f"{family}.pyx")], [*BUILDS[build], flag]
            )


def chosen_builds() -> list[str]:
    chosen = os.environ.get("BBRT_BUILDS") or ",".join(INSTRUCTION_SETS)
    names = list(BUILDS) if chosen == "all" else chosen.split(",")
    if not set(names) <= set(BUILDS):
        raise SystemExit(f"BBRT_BUILDS is {chosen!r}, but the builds for this platform are: {', '.join(BUILDS)}")
    return names


def fingerprint() -> bytes:
    """Hashes every source that gives an op list its meaning. A .bbrt with another fingerprint is compiled again."""
    patterns = ("**/*.pyx", "**/*.pxd", "**/*.pxi", "**/*.h", "program.py", "runtime/host.py", "runtime/hosted/*.py")
    sources = sorted(source for pattern in patterns for source in Path("bbrt").glob(pattern))
    contents = repr([(source.as_posix(), source.read_text("utf-8")) for source in sources])
    return hashlib.sha256(contents.encode()).digest()[:12]


def write_manifest() -> None:
    contents = {library.build: tuple(module.name for module in library.modules) for library in libraries(BUILDS)}
    text = f'"""Written by setup.py."""\n\nFINGERPRINT = {fingerprint()!r}\nCONTENTS = {contents!r}\n'
    module = Path("bbrt/_manifest.py")
    if not module.exists() or module.read_text() != text:
        module.write_text(text)


if __name__ == "__main__":  # not in Cython's worker processes
    write_manifest()
    setup(ext_modules=list(libraries(chosen_builds())), cmdclass={"build_ext": Build})
