"""The module-level functions."""

from __future__ import annotations

import logging
import operator
from typing import Any

import bbrt

__version__ = "1.32.0"  # the release whose interface this follows; libraries compare against it

PROVIDER = "CPUExecutionProvider"
LOG_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)
session_seed: int | None = None
load_options: dict[str, Any] = {}  # from `install`, for every session


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_all_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"bbrt {bbrt.__version__}, with the interface of ONNX Runtime {__version__}"


def has_collective_ops() -> bool:
    return False


def set_seed(seed: int) -> None:
    """Each later session draws the sequence that this seed starts, in the operators that have no seed of their own."""
    global session_seed
    session_seed = operator.index(seed) % 2**63


def set_default_logger_severity(severity: int) -> None:
    """Sets the level of the "bbrt" logger, from 0 (verbose) to 4 (fatal)."""
    if severity not in range(len(LOG_LEVELS)):
        raise RuntimeError(f"the logging severity must be from 0 to 4, found {severity!r}")
    logging.getLogger("bbrt").setLevel(LOG_LEVELS[severity])


def set_default_logger_verbosity(verbosity: int) -> None:
    """Does nothing: there is only one level of verbose logging."""


def disable_telemetry_events() -> None:
    """Does nothing: bbrt has no telemetry."""


def enable_telemetry_events() -> None:
    """Does nothing: bbrt has no telemetry."""


def preload_dlls(*arguments: Any, **keywords: Any) -> None:
    """Does nothing: there are no GPU libraries to load."""
