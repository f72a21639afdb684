"""One fresh process's time from `import` to its first result. It imports nothing that NumPy has not already."""

import pickle
import sys
import time

import numpy  # noqa: F401


def megabytes(field: str) -> float:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1024


def main(runtime: str, path: str, feed_path: str, threads: str) -> None:
    with open(feed_path, "rb") as file:
        feed = pickle.load(file)
    private, resident, start = megabytes("RssAnon"), megabytes("VmRSS"), time.perf_counter()
    if runtime == "bbrt":
        import bbrt

        model = bbrt.load(path, threads=int(threads))
    else:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = int(threads), 3
        model = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    loading, load_peak = time.perf_counter() - start, megabytes("VmHWM") - resident
    arguments, start = (feed,) if runtime == "bbrt" else (None, feed), time.perf_counter()
    model.run(*arguments)
    seconds = loading + time.perf_counter() - start
    print(1000 * seconds, megabytes("RssAnon") - private, megabytes("VmHWM") - resident, load_peak)


if __name__ == "__main__":
    main(*sys.argv[1:])
