"""Time fresh processes from `import` to the first result beside ONNX Runtime, with their memory. Needs Linux."""

import compileall
import json
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import onnxruntime

import bbrt
from benchmarks.command import parse_command_line, restart_without_blas_overrides
from benchmarks.runtimes import Settings
from benchmarks.workloads import WORKLOADS, Workload

DEFAULT_NAMES = ("mlp_1", "silero_vad", "ocr_cls", "minilm_16", "resnet50", "piper")
AVERAGED = DEFAULT_NAMES[:4]
FIRST_SEEN = "bbrt .onnx, first seen"
FIRST_SEEN_GROUPS = (AVERAGED, DEFAULT_NAMES[3:])  # where importing costs most, and where weights and passes do
FEWEST_ROUNDS = 3
PROGRAM = Path(__file__).with_name("first_result.py").read_text()


class Start(NamedTuple):
    milliseconds: float
    private_megabytes: float
    peak_megabytes: float
    load_peak_megabytes: float  # before the first run


def start(runtime: str, path: Path, folder: Path, threads: int) -> Start:
    command = [sys.executable, "-c", PROGRAM, runtime, str(path), str(folder / "feed"), str(threads)]
    environment = os.environ | {"BBRT_CACHE_DIR": str(folder / "cache")}
    return Start(*map(float, subprocess.check_output(command, env=environment).split()))


def save_as_ort(source: Path, target: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(target), 3
    options.add_session_config_entry("session.save_model_format", "ORT")
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def measure(workload: Workload, settings: Settings, seconds: float, folder: Path) -> dict[str, Start]:
    """The median start of each form, over alternating rounds."""
    source = workload.path()
    (folder / "feed").write_bytes(pickle.dumps(workload.feeds()[0]))
    bbrt.compile(source, precision=settings.precision).save(folder / "model.bbrt")
    save_as_ort(source, folder / "model.ort")
    forms = {
        "onnxruntime .onnx": source,
        "onnxruntime .ort": folder / "model.ort",
        "bbrt .bbrt, first load": folder / "model.bbrt",  # which copies it into the empty cache
        "bbrt .bbrt": folder / "model.bbrt",
        FIRST_SEEN: source,
        "bbrt .onnx, cached": source,
    }
    rounds: list[list[Start]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < FEWEST_ROUNDS or time.perf_counter() < deadline:
        shutil.rmtree(folder / "cache", ignore_errors=True)
        rounds.append([start(form.split()[0], path, folder, settings.threads) for form, path in forms.items()])
    return {form: Start(*map(statistics.median, zip(*starts))) for form, starts in zip(forms, zip(*rounds))}


def main() -> None:
    restart_without_blas_overrides()
    workloads, settings, options = parse_command_line(
        "python -m benchmarks.startup", __doc__, WORKLOADS, DEFAULT_NAMES, 10.0
    )
    compileall.compile_dir(Path(bbrt.__file__).parent, quiet=2)  # as installing does
    table, results = sys.stderr if options.json else sys.stdout, {}
    print("Speed-up is over ONNX Runtime's better form, and for a first-seen model over its .onnx.", file=table)
    print(f"{'':40} {'ms':>8} {'speed-up':>9} {'private MB':>11} {'peak MB':>8} {'of load':>8}", file=table)
    ratios: dict[str, dict[str, float]] = {}  # by form and workload
    heavier = []
    for workload in workloads:
        with tempfile.TemporaryDirectory() as folder:
            starts = measure(workload, settings, options.seconds, Path(folder))
            size_ratio = Path(folder, "model.bbrt").stat().st_size / workload.path().stat().st_size
        if starts[FIRST_SEEN].load_peak_megabytes > starts["onnxruntime .onnx"].load_peak_megabytes:
            heavier.append(workload.name)
        from_onnx, from_ort = starts["onnxruntime .onnx"].milliseconds, starts["onnxruntime .ort"].milliseconds
        for form, (milliseconds, private, peak, load_peak) in starts.items():
            ratio = (from_onnx if form == FIRST_SEEN else min(from_onnx, from_ort)) / milliseconds
            ratios.setdefault(form, {})[workload.name] = ratio
            print(
                f"{workload.name:16} {form:23} {milliseconds:8.1f} {ratio:8.2f}x {private:11.1f} {peak:8.1f} "
                f"{load_peak:8.1f}",
                file=table,
            )
        print(f"{workload.name:16} its .bbrt is {size_ratio:.2f}x the size of its .onnx", file=table, flush=True)
        results[workload.name] = {form: value._asdict() for form, value in starts.items()} | {"size_ratio": size_ratio}
    if results.keys() >= set(AVERAGED):
        print(f"Geometric mean of the speed-ups of {', '.join(AVERAGED)}:", file=table)
        for form in ("bbrt .bbrt", "bbrt .bbrt, first load"):
            mean = statistics.geometric_mean(ratios[form][name] for name in AVERAGED)
            print(f"{'':16} {form:32} {mean:8.2f}x", file=table)
    for names in FIRST_SEEN_GROUPS:
        if results.keys() >= set(names):
            mean = statistics.geometric_mean(1 / ratios[FIRST_SEEN][name] for name in names)
            print(f"First seen, {', '.join(names)} take {mean:.2f}x ONNX Runtime's time (geometric mean).", file=table)
    print(f"Compiling peaks above ONNX Runtime's load on: {', '.join(heavier) or 'none'}.", file=table)
    if options.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
