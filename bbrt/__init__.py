"""bbrt: a CPU runtime for ONNX models. Names are imported when first used, to keep start-up short."""

import gc
import importlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from bbrt import _libraries as _libraries
from bbrt.errors import Error, InputError, InternalError, ModelError, RunError, Timeout

if TYPE_CHECKING:
    from bbrt import op as op
    from bbrt import random as random
    from bbrt import ray as ray
    from bbrt.compiler import infer_shapes as infer_shapes
    from bbrt.decoding.decoder import Decoder as Decoder
    from bbrt.loading import compile as compile
    from bbrt.loading import load as load
    from bbrt.loading.model import Model as Model
    from bbrt.quantizing import quantize as quantize
    from bbrt.roles.events import Failure as Failure
    from bbrt.roles.events import Message as Message
    from bbrt.roles.events import Output as Output
    from bbrt.roles.language import Role as Role
    from bbrt.roles.language import State as State
    from bbrt.roles.language import collect as collect
    from bbrt.roles.language import interval as interval
    from bbrt.roles.language import send as send
    from bbrt.roles.node import Node as Node
    from bbrt.roles.part import Part as Part
    from bbrt.roles.partitioning import partition as partition
    from bbrt.roles.simulation import Simulation as Simulation
    from bbrt.roles.splitting import split as split
    from bbrt.tracing.control import cond as cond
    from bbrt.tracing.control import scan as scan
    from bbrt.tracing.control import while_loop as while_loop
    from bbrt.tracing.errors import TraceError as TraceError
    from bbrt.tracing.folding import reduce as reduce
    from bbrt.tracing.folding import sort as sort
    from bbrt.tracing.imported import from_onnx as from_onnx
    from bbrt.tracing.jitting import asarray as asarray
    from bbrt.tracing.jitting import jit as jit
    from bbrt.tracing.modules import module as module
    from bbrt.tracing.modules import trace as trace
    from bbrt.tracing.numpy.triangular import solve_triangular as solve_triangular
    from bbrt.tracing.slots import Slot as Slot
    from bbrt.tracing.specs import boolean as boolean
    from bbrt.tracing.specs import f16 as f16
    from bbrt.tracing.specs import f32 as f32
    from bbrt.tracing.specs import f64 as f64
    from bbrt.tracing.specs import i8 as i8
    from bbrt.tracing.specs import i16 as i16
    from bbrt.tracing.specs import i32 as i32
    from bbrt.tracing.specs import i64 as i64
    from bbrt.tracing.specs import u8 as u8
    from bbrt.tracing.specs import u16 as u16
    from bbrt.tracing.specs import u32 as u32
    from bbrt.tracing.specs import u64 as u64
    from bbrt.tracing.transforms import grad as grad
    from bbrt.tracing.transforms import value_and_grad as value_and_grad
    from bbrt.tracing.transforms import vmap as vmap

__version__ = "0.1.0"

_HOMES = {
    "load": "bbrt.loading",
    "compile": "bbrt.loading",
    "Model": "bbrt.loading.model",
    "Decoder": "bbrt.decoding.decoder",
    "quantize": "bbrt.quantizing",
    "infer_shapes": "bbrt.compiler",
    **dict.fromkeys(["module", "trace"], "bbrt.tracing.modules"),
    **dict.fromkeys(["asarray", "jit"], "bbrt.tracing.jitting"),
    "from_onnx": "bbrt.tracing.imported",
    "Slot": "bbrt.tracing.slots",
    "TraceError": "bbrt.tracing.errors",
    **dict.fromkeys(
        ["boolean", "f16", "f32", "f64", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"], "bbrt.tracing.specs"
    ),
    **dict.fromkeys(["cond", "scan", "while_loop"], "bbrt.tracing.control"),
    **dict.fromkeys(["reduce", "sort"], "bbrt.tracing.folding"),
    **dict.fromkeys(["grad", "value_and_grad", "vmap"], "bbrt.tracing.transforms"),
    "solve_triangular": "bbrt.tracing.numpy.triangular",
    **dict.fromkeys(["Role", "State", "collect", "interval", "send"], "bbrt.roles.language"),
    **dict.fromkeys(["Failure", "Message", "Output"], "bbrt.roles.events"),
    "Node": "bbrt.roles.node",
    "Part": "bbrt.roles.part",
    "partition": "bbrt.roles.partitioning",
    "Simulation": "bbrt.roles.simulation",
    "split": "bbrt.roles.splitting",
}
_MODULES = ("op", "random")
__all__ = ["Error", "InputError", "InternalError", "ModelError", "RunError", "Timeout", *_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in (*_MODULES, "ray"):  # which `from bbrt import *` leaves out, as it would hide Ray itself
        return importlib.import_module(f"bbrt.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'bbrt' has no attribute {name!r}")
    was_collecting = gc.isenabled()
    gc.disable()  # an import makes many objects and no garbage
    try:
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    finally:
        if was_collecting:
            gc.enable()
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)


def _at_fork(step: str) -> Callable[[], None]:
    return lambda: getattr(importlib.import_module("bbrt._forks"), step)()  # most processes never fork


os.register_at_fork(
    before=_at_fork("before_fork"), after_in_parent=_at_fork("after_fork"), after_in_child=_at_fork("after_fork")
)
