import os

import pytest
from sketches import sketch

import bbrt
from bbrt.runtime.options import core_count, cpu_quota, thread_count


@pytest.mark.parametrize(
    "membership, files, quota",
    [
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/a/b", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "400000 100000"}, 1),
        ("0::/name/outside", {"cpu.max": "50000 100000"}, 0.5),
        ("3:memory:/\n2:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, 3),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, float("inf")),
        ("", {}, float("inf")),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, quota):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n" * bool(text))
    assert cpu_quota(str(tmp_path / "membership"), str(tmp_path)) == quota


@pytest.mark.parametrize(
    "siblings, cpus, cores",
    [
        (["0,2", "1,3", "0,2", "1,3"], {0, 1, 2, 3}, 2),
        (["0,2", "1,3", "0,2", "1,3"], {0, 1}, 2),
        (["0,2", "1,3", "0,2", "1,3"], {0, 1, 2}, 2),
        (["0-1", "0-1", "2", "3"], {0, 1, 2, 3}, 3),  # large cores and small ones
        ([], {0, 1, 2}, 3),
    ],
)
def test_physical_cores(tmp_path, monkeypatch, siblings, cpus, cores):
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    for cpu, text in enumerate(siblings):
        (tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(text + "\n")
    assert core_count(cpus, str(tmp_path)) == cores


def test_the_default_thread_count(monkeypatch):
    monkeypatch.delenv("BBRT_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("bbrt.runtime.options.core_count", lambda cpus: len(cpus) - 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(6)), raising=False)
    for quota, threads in ((2.5, 2), (0.2, 1), (5, 4), (float("inf"), 4)):
        monkeypatch.setattr("bbrt.runtime.options.cpu_quota", lambda quota=quota: quota)
        assert thread_count(None) == threads
    for text, threads in {"5": 5, "2,4": 2, "100": 6, "0": 4, "": 4, "all": 4, " 1 ": 1}.items():
        monkeypatch.setenv("OMP_NUM_THREADS", text)
        assert thread_count(None) == threads
    monkeypatch.setenv("BBRT_NUM_THREADS", "3")
    assert [thread_count(threads) for threads in (None, 5, 10**6)] == [3, 5, 64]
    monkeypatch.setenv("BBRT_NUM_THREADS", "many")
    with pytest.raises(bbrt.InputError, match=r"BBRT_NUM_THREADS.*'many'"):
        thread_count(None)


BAD_OPTIONS = {
    "threads": [0, -1, 1.5, "2", True],
    "max_memory": [0, -1, "1GB", 2**70],
    "seed": [-1, 0.5, 2**64],
    "precision": ["f16", 32],
    "optimize": ["no"],
    "shapes": [[1], {"x": 3}, {"x": "n"}, {"x": (-2,)}, {"x": (1.5,)}, {0: (1,)}, {"x": (1,) * 17}],
}


@pytest.mark.parametrize("name", BAD_OPTIONS)
def test_bad_options_are_named(name, tmp_path):
    proto = sketch("float[n] x", "y = Relu(x)")
    bbrt.compile(proto).save(tmp_path / "m.bbrt")
    for value in BAD_OPTIONS[name]:
        for source in (proto, tmp_path / "m.bbrt"):
            with pytest.raises(bbrt.InputError, match=name):
                bbrt.load(source, **{name: value})
