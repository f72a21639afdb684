import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import bbrt
from bbrt._cpu import ADDITIONS, FEATURES, NEEDS, choose_builds, supported_builds

EVERY_BUILD = [*NEEDS, *ADDITIONS]
EVERY_FEATURE = set().union(*ADDITIONS.values())
on_x86_linux = pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="x86-64 only")


@pytest.fixture(autouse=True)
def no_choice(monkeypatch):
    monkeypatch.delenv("BBRT_ISA", raising=False)


@on_x86_linux
def test_detection_agrees_with_linux():
    flags = re.search(r"^flags\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[1].replace("_", "").split()
    renamed = {"sse3": "pni", "lahf": "lahflm", "lzcnt": "abm", "bmi": "bmi1", "sse4.1": "sse41", "sse4.2": "sse42"}
    renamed |= {"ymm state": "avx", "zmm state": "avx512f"}
    assert {name for name in EVERY_FEATURE if renamed.get(name, name) in flags} == FEATURES & EVERY_FEATURE


@on_x86_linux
@pytest.mark.skipif(not shutil.which("gcc"), reason="asks the compiler")
@pytest.mark.parametrize(("build", "level"), [("avx2", "x86-64-v3"), ("avx512", "x86-64-v4")])
def test_a_build_needs_all_that_the_compiler_may_use(build, level):
    def enabled(architecture):
        text = subprocess.check_output(["gcc", "-Q", "--help=target", f"-march={architecture}"], text=True)
        return set(re.findall(r"^\s+-m(\S+)\s+\[enabled\]", text, re.MULTILINE))

    aliases = {"sahf", "sse4", "crc32", "mwait", "evex512", "no-evex512"}  # parts of others, or other names for them
    assert enabled(level) - enabled("x86-64") - aliases <= NEEDS[build]


def test_the_best_build_comes_last_after_its_additions():
    assert choose_builds(EVERY_BUILD, EVERY_FEATURE) == ["avx512_bf16", "avx512_vnni", "avx512"]
    assert choose_builds(EVERY_BUILD, EVERY_FEATURE - {"zmm state"}) == ["avx2_vnni", "avx2"]
    assert choose_builds(["baseline", "avx2_vnni"], EVERY_FEATURE) == ["baseline"]


@pytest.mark.parametrize("missing", ["f16c", "movbe", "lzcnt", "popcnt", "ymm state"])
def test_a_cpu_that_lacks_one_feature_gets_the_baseline_or_a_clear_error(missing):
    features = EVERY_FEATURE - {missing}
    assert choose_builds(EVERY_BUILD, features) == supported_builds(features) == ["baseline"]
    with pytest.raises(bbrt.Error, match=f"suits this CPU .avx2 needs {missing}"):
        choose_builds(["runtime", "avx2"], features)


def test_no_build_at_all():
    with pytest.raises(bbrt.Error, match="there is none"):
        choose_builds([])


def test_a_chosen_build_must_be_usable(monkeypatch):
    monkeypatch.setenv("BBRT_ISA", "avx2+vnni")
    assert choose_builds(EVERY_BUILD, EVERY_FEATURE) == ["avx2_vnni", "avx2"]
    for chosen in ("avx512", "avx2_vnni", "avx2+bf16", "+"):
        monkeypatch.setenv("BBRT_ISA", chosen)
        with pytest.raises(bbrt.Error, match=r"offer only: avx2, baseline, checked, avx2\+vnni"):
            choose_builds(EVERY_BUILD, ADDITIONS["avx2_vnni"])
