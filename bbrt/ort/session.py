"""InferenceSession."""

from __future__ import annotations

import os
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import bbrt
import bbrt.ort.environment as environment
from bbrt.errors import UnreadableModel
from bbrt.loading import open_model
from bbrt.ort.binding import IOBinding, OrtValue
from bbrt.ort.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, InvalidGraph, InvalidProtobuf, NoSuchFile
from bbrt.ort.descriptions import ModelMetadata, NodeArg, describe_model, describe_ports
from bbrt.ort.environment import PROVIDER
from bbrt.ort.options import RunOptions, SessionOptions
from bbrt.runtime.options import RUN_OPTIONS, compiler_options

Names = Sequence[str] | None
SHRINK_KEY = "memory.enable_memory_arena_shrinkage"


def _check_providers(providers: Any, provider_options: Any) -> None:
    if providers is None:
        return
    if not isinstance(providers, Sequence) or isinstance(providers, str):
        raise ValueError("'providers' should be a sequence of names, or of (name, options) pairs")
    if provider_options is not None and len(provider_options) != len(providers):
        raise ValueError("'providers' and 'provider_options' should be the same length if both are given")
    for provider in providers:
        name = provider[0] if isinstance(provider, tuple) and len(provider) == 2 else provider
        if not isinstance(name, str):
            raise ValueError("'providers' values must be either strings or (string, dict) tuples")
        if name != PROVIDER:
            message = f"Specified provider {name!r} is not in available provider names; bbrt has only {PROVIDER!r}"
            warnings.warn(message, stacklevel=3)


def _load(source: str | bytes, options: SessionOptions, shapes: Any = None) -> bbrt.Model:
    installed = dict(environment.load_options)
    threads, max_memory, bind = (installed.pop(name, None) for name in RUN_OPTIONS)
    if threads is None and options.intra_op_num_threads > 0:
        threads = options.intra_op_num_threads
    if shapes:
        installed["shapes"] = shapes
    try:
        given = compiler_options(**installed, sequence_seed=environment.session_seed)
        return open_model(source, given, threads, max_memory, bind, reuse=True)
    except UnreadableModel as error:
        raise InvalidProtobuf(str(error)) from error
    except bbrt.ModelError as error:
        is_missing = isinstance(error.__cause__, FileNotFoundError)
        raise (NoSuchFile if is_missing else InvalidGraph)(str(error)) from error


def _copy_model(source: str | bytes, path: str) -> None:
    """Callers load this file next time, perhaps with ONNX Runtime itself, so it has to be ONNX."""
    import onnx

    from bbrt.compiler.frontend.editing import whole_model

    onnx.save(whole_model(source, inline=False), path)


class InferenceSession:
    """A model, loaded with `bbrt.load`. Unlike ONNX Runtime's, it pickles and survives `fork`."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **keywords: Any,  # as in ONNX Runtime, which passes over those that it does not know
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"expected a path or bytes, found {type(path_or_bytes).__name__}")
        _check_providers(providers, provider_options)
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        self._model_path = source if isinstance(source, str) else None
        self._options = options = sess_options or SessionOptions()
        self._model = _load(source, options)
        inputs = self.get_inputs()
        if shapes := {
            argument.name: [options._sizes.get(size) if isinstance(size, str) else size for size in argument.shape]
            for argument in inputs
            if options._sizes.keys() & argument.shape
        }:
            self._model = _load(source, options, shapes)
        if options.optimized_model_filepath:
            _copy_model(source, options.optimized_model_filepath)
        self._absent = {argument.name: None for argument in inputs if argument.type.startswith("optional")}
        self._profiling_start = time.time_ns() if options.enable_profiling else 0
        self._profiled_feed: Mapping[str, Any] | None = None

    def run(
        self, output_names: Names, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs, or all of them for None or an empty list."""
        results = self._run(output_names or None, input_feed, run_options, None)
        return [results[name] for name in output_names] if output_names else list(results.values())

    def _run(self, names: Names, feed: Mapping[str, Any], options: RunOptions | None, out: Any) -> dict[str, Any]:
        if self._absent:
            feed = {**self._absent, **feed}
        if options is not None and options.terminate:
            raise Fail("Exiting due to terminate flag being set to true.")
        try:
            results = self._model.run(feed, names, out, options._deadline if options else None)
        except bbrt.InputError as error:
            if any(port.name not in feed for port in self._model.inputs):
                raise  # a ValueError, as in ONNX Runtime
            raise InvalidArgument(str(error)) from error
        except bbrt.Error as error:
            raise Fail(str(error)) from error
        if self._profiling_start:
            self._profiled_feed = dict(feed)
        if options is not None and options._entries.get(SHRINK_KEY):
            self._model.trim()
        return results  # type: ignore[no-any-return]

    def run_async(
        self,
        output_names: Names,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], Any],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on another thread, which then calls `callback(results, user_data, error message)`."""

        def work(feed: Mapping[str, Any]) -> None:
            try:
                results, message = self.run(output_names, feed, run_options), ""
            except bbrt.Error as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        threading.Thread(target=work, args=[dict(input_feed)]).start()

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Mapping[str, OrtValue], run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        feed = {name: value._value for name, value in input_dict_ort_values.items()}
        return [OrtValue(result) for result in self.run(output_names, feed, run_options)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not iobinding._buffers:
            raise RuntimeError("at least one output must be bound")
        out = {name: buffer for name, buffer in iobinding._buffers.items() if buffer is not None}
        try:
            iobinding._results = self._run(list(iobinding._buffers), iobinding._inputs, run_options, out)
        except bbrt.Error as error:
            raise RuntimeError(f"Error in execution: {error}") from error

    def get_inputs(self) -> list[NodeArg]:
        return describe_ports(self._model.program, self._model.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return describe_ports(self._model.program, self._model.outputs, are_outputs=True)

    def get_overridable_initializers(self) -> list[NodeArg]:
        program = self._model.program
        return describe_ports(program, [port for port in program.inputs if port.default >= 0])

    def get_modelmeta(self) -> ModelMetadata:
        return describe_model(self._model.program)

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        _check_providers(providers, provider_options)

    def enable_fallback(self) -> None:
        """Does nothing: there is one provider."""

    def disable_fallback(self) -> None:
        """Does nothing: there is one provider."""

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start

    def end_profiling(self) -> str:
        """Writes a trace of the model on its latest inputs and returns the path, or "" if profiling is off."""
        import json

        if not self._profiling_start:
            return ""
        events = [] if self._profiled_feed is None else self._model.profile(self._profiled_feed).trace_events()
        path = f"{self._options.profile_file_prefix}_{self._profiling_start}.json"
        with open(path, "w") as file:
            json.dump(events, file)
        self._profiling_start, self._profiled_feed = 0, None
        return path
