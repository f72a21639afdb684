"""Options, with ONNX Runtime's names and defaults. docs/onnxruntime.md says which ones have an effect."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

from bbrt.ort.capi import onnxruntime_pybind11_state as errors
from bbrt.runtime.executor import Deadline


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class _Options:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict)

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _get_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} does not have configuration with key: {key}")
        return self._entries[key]


@dataclass(slots=True, eq=False)
class SessionOptions(_Options):
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _sizes: dict[str, int] = field(default_factory=dict)

    add_session_config_entry = _Options._add_entry
    get_session_config_entry = _Options._get_entry

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes[name] = size

    def _refuse(self, *arguments: Any) -> NoReturn:
        """Ignoring these would change what the model computes."""
        raise errors.NotImplemented("bbrt.ort takes no custom operators, replacement initializers or denotations")

    register_custom_ops_library = add_free_dimension_override_by_denotation = _refuse
    add_initializer = add_external_initializers = add_external_initializers_from_files_in_memory = _refuse


@dataclass(slots=True, eq=False)
class RunOptions(_Options):
    only_execute_path_to_fetches: bool = False
    _deadline: Deadline = field(default_factory=Deadline)

    add_run_config_entry = _Options._add_entry
    get_run_config_entry = _Options._get_entry

    @property
    def terminate(self) -> bool:
        """Setting it stops the runs that have these options, from any thread."""
        return bool(self._deadline.is_cancelled)

    @terminate.setter
    def terminate(self, value: bool) -> None:
        if value:
            self._deadline.cancel()
        elif self.terminate:
            self._deadline = Deadline()
