"""Check and time each operator family alone, beside ONNX Runtime.

The floor is the work at the measured float32 peak, or the bytes at the speed of memory. So integer products, and
data that fits in a cache, can pass 100% of it.
"""

import sys

from benchmarks.cases import CASES
from benchmarks.command import parse_command_line, restart_without_blas_overrides
from benchmarks.comparison import TOLERANCE, compare
from benchmarks.report import Report

PEERS = ("onnxruntime",)


def main() -> int:
    restart_without_blas_overrides()
    cases, settings, options = parse_command_line("python -m benchmarks.kernels", __doc__, CASES, ["*"], 0.3)
    report = Report(cases, PEERS, settings, options.json)
    for case in cases:
        model = case.model().SerializeToString()
        report.add(case, compare(model, [case.feed()], PEERS, settings, TOLERANCE, options.seconds), *case.work())
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
