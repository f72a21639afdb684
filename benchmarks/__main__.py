"""Check and time bbrt beside ONNX Runtime and OpenVINO on whole models. The group "more" runs only when named."""

import sys
from dataclasses import replace

from benchmarks.command import parse_command_line, restart_without_blas_overrides
from benchmarks.comparison import compare
from benchmarks.report import Report
from benchmarks.runtimes import FIXED_OPENVINO
from benchmarks.workloads import DEFAULT_GROUPS, WORKLOADS

PEERS = ("onnxruntime", "openvino", FIXED_OPENVINO)


def main() -> int:
    restart_without_blas_overrides()
    workloads, settings, options = parse_command_line("python -m benchmarks", __doc__, WORKLOADS, DEFAULT_GROUPS, 3.0)
    # Built first, so that no download or export interrupts the table.
    paths = [str(workload.path()) for workload in workloads]
    report = Report(workloads, PEERS, settings, options.json)
    for workload, path in zip(workloads, paths, strict=True):
        own = replace(settings, skip_padding=workload.skip_padding)
        comparison = compare(path, workload.feeds(), PEERS, own, workload.tolerance, options.seconds)
        report.add(workload, comparison, workload.multiply_adds, workload.weight_bytes)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
