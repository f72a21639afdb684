"""What this CPU can run, and so which builds of the kernels to use."""
from libc.stdint cimport uint32_t

import os

from bbrt.errors import Error


cdef extern from * nogil:
    """
    #if defined(__x86_64__)
    #include <cpuid.h>
    #define CPUID(leaf, subleaf, r) __cpuid_count(leaf, subleaf, r[0], r[1], r[2], r[3])
    #define XGETBV() ({ unsigned low, high; __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0)); low; })
    #else
    #define CPUID(leaf, subleaf, r) (r[0] = r[1] = r[2] = r[3] = 0)
    #define XGETBV() 0
    #endif
    """
    void read_cpuid "CPUID"(uint32_t leaf, uint32_t subleaf, uint32_t* registers)
    uint32_t saved_registers "XGETBV"()

cdef enum:
    EAX, EBX, ECX, EDX

# All that the compiler may use in each build. AVX2's is the x86-64 psABI's level v3, and AVX-512's is v4.
_AVX2 = {
    "cx16", "lahf", "popcnt", "sse3", "ssse3", "sse4.1", "sse4.2",
    "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave", "ymm state",
}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "zmm state"}
NEEDS = {  # best first
    "avx512": _AVX512,
    "avx2": _AVX2,
    "baseline": set(),
    "checked": set(),
}
ADDITIONS = {
    "avx512_bf16": _AVX512 | {"avx512bf16"},
    "avx512_vnni": _AVX512 | {"avx512vnni"},
    "avx2_vnni": _AVX2 | {"avxvnni"},
}


cdef uint32_t[4] registers


cdef const uint32_t* cpuid(uint32_t leaf, uint32_t subleaf=0) noexcept:
    read_cpuid(leaf, subleaf, registers)
    return registers


cdef set named_bits(uint32_t word, dict positions):
    return {name for name, position in positions.items() if word >> <int>position & 1}


cdef set detect():
    """The bits are those of Intel's manual, under CPUID. A leaf above the last would repeat another's answer."""
    cdef uint32_t last_leaf = cpuid(0)[EAX], state
    found = named_bits(cpuid(1)[ECX], {
        "sse3": 0, "pclmul": 1, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "movbe": 22,
        "popcnt": 23, "xsave": 26, "osxsave": 27, "avx": 28, "f16c": 29,
    })
    found |= named_bits(cpuid(0x80000001U)[ECX], {"lahf": 0, "lzcnt": 5})  # every x86-64 has this leaf
    if last_leaf >= 7:
        cpuid(7)
        found |= named_bits(registers[EBX], {
            "bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30,
            "avx512vl": 31,
        })
        found |= named_bits(registers[ECX], {"avx512vnni": 11})
        if registers[EAX] >= 1:
            found |= named_bits(cpuid(7, 1)[EAX], {"avxvnni": 4, "avx512bf16": 5})
    if "osxsave" in found:  # wide registers are usable only if the operating system saves them
        state = saved_registers()
        if state & 0x06 == 0x06:
            found.add("ymm state")
        if state & 0xe0 == 0xe0:
            found.add("zmm state")
    return found


FEATURES = frozenset(detect())


def supported_builds(features=FEATURES) -> list:
    """The instruction sets that a CPU runs, best first."""
    return [build for build in NEEDS if build != "checked" and NEEDS[build] <= features]


def choose_builds(list present, features=FEATURES) -> list:
    """Which of the builds that are `present` to take a kernel family from, best first.

    BBRT_ISA names an instruction set, and after it any additions to use: "avx2", or "avx512+vnni+bf16".
    """
    bases = [build for build in NEEDS if build in present and NEEDS[build] <= features]
    additions = [build for build in ADDITIONS
                 if build in present and ADDITIONS[build] <= features and build.split("_")[0] in bases]
    if not bases:
        lacks = [f"{build} needs {', '.join(sorted(NEEDS[build] - features))}" for build in NEEDS if build in present]
        raise Error(f"no installed build of bbrt's kernels suits this CPU ({'; '.join(lacks) or 'there is none'}); "
                    "install bbrt again without setting BBRT_BUILDS")
    chosen = os.environ.get("BBRT_ISA")
    if not chosen:
        return [build for build in additions if build.split("_")[0] == bases[0]] + [bases[0]]
    base, *added = chosen.split("+")
    builds = [f"{base}_{name}" for name in added]
    if base not in bases or not set(builds) <= set(additions):
        offered = ", ".join(bases + additions).replace("_", "+")
        raise Error(f"BBRT_ISA is {chosen!r}, but this CPU and installation offer only: {offered}")
    return [*builds, base]
