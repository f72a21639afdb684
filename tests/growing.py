"""Grows a random graph node by node, and works out what each node should give for two feeds of different sizes.

The oracle runs one node at a time, so none of its own rewrites take part. It also runs each node on values that carry
a little noise. A node that magnifies the noise is left out, because rounding alone could make runtimes disagree on it.
"""

import warnings
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from support import session

OPSET = 22
FEEDS = 2
NOISE = 2e-6  # of a value's largest magnitude, added at each node
MAX_DRIFT = 1e-4
TOLERANCE = 5 * MAX_DRIFT
MAX_ELEMENTS = 100_000
MAX_RANK = 6
NOISE_SIGNS = (0, 1, -1)  # both ways, so that noise crosses any threshold that rounding could


class Unsuitable(Exception):
    """A node is invalid for these operands, too large, or too sensitive to rounding."""


class Tensor(NamedTuple):
    name: str
    arrays: list  # by feed, and then by the sign of the noise
    is_constant: bool = False

    @property
    def exact(self):
        return [versions[0] for versions in self.arrays]

    @property
    def shape(self):
        """An int for each axis that has one size in all feeds, and a tuple of sizes for each other."""
        by_axis = zip(*(array.shape for array in self.exact))
        return [sizes[0] if len(set(sizes)) == 1 else sizes for sizes in by_axis]

    @property
    def rank(self):
        return self.exact[0].ndim

    @property
    def dtype(self):
        return self.exact[0].dtype

    @property
    def is_ever_empty(self):
        return not all(array.size for array in self.exact)

    def size(self, axis):
        """An axis that weights must fit."""
        if not -self.rank <= axis < self.rank or not isinstance(self.shape[axis], int):
            raise Unsuitable
        return self.shape[axis]


def _port(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def _model(nodes, inputs, outputs, constants):
    ports = [onnx.ValueInfoProto(name=name) for name in outputs]
    stored = [numpy_helper.from_array(tensor.exact[0], tensor.name) for tensor in constants]
    graph = helper.make_graph(nodes, "grown", inputs, ports, stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)


def _magnitude(array):
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _oracle(node, operands, feed):
    """A function that runs `node`. ONNX Runtime can crash on empty tensors, so it is never given one."""
    varying = {each.name: each.exact[feed] for each in operands if not each.is_constant}
    constants = {each.name: each for each in operands if each.is_constant}.values()
    ports = [_port(name, array.dtype, array.shape) for name, array in varying.items()]
    model = _model([node], ports, node.output, constants)
    inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    types = [port.type.tensor_type for port in inferred.graph.output]
    shapes = [[axis.dim_value if axis.HasField("dim_value") else 1 for axis in each.shape.dim] for each in types]
    if any(min(shape, default=0) < 0 or np.prod(shape) > MAX_ELEMENTS or len(shape) > MAX_RANK for shape in shapes):
        raise Unsuitable
    if all(0 in shape for shape in shapes) and all(
        axis.HasField("dim_value") for each in types for axis in each.shape.dim
    ):
        dtypes = [helper.tensor_dtype_to_np_dtype(each.elem_type) for each in types]
        return lambda _: [np.empty(shape, dtype) for shape, dtype in zip(shapes, dtypes)]
    runtime = session(model) if all(each.exact[feed].size for each in operands) else ReferenceEvaluator(model)
    return lambda arrays: [np.asarray(output) for output in runtime.run(None, arrays)]


class Graph:
    def __init__(self, random, dtype):
        self.random, self.dtype = random, np.dtype(dtype)
        self.numbers = np.random.default_rng(random.randrange(1000))
        self.nodes, self.ports, self.inputs, self.constants = [], [], [], []
        self.floats = []  # what later steps may use
        self.results = []

    def chance(self, probability):
        return self.random.randrange(100) >= 100 * (1 - probability)  # so that shrinking leads to False

    def pick(self, *choices):
        return self.random.choice(choices)

    def constant(self, values, dtype=None):
        array = np.asarray(values, dtype or self.dtype)
        self.constants.append(Tensor(f"c{len(self.constants)}", [[array] * len(NOISE_SIGNS)] * FEEDS, True))
        return self.constants[-1]

    def integers(self, values):
        return self.constant(values, np.int64)

    def input(self, shape, scale=1.0, offset=0.0):
        """Axes of one size are usually declared. The others have no name, or one that says which are equal."""
        shapes = [[size if isinstance(size, int) else size[feed] for size in shape] for feed in range(FEEDS)]
        if max(np.prod(each) for each in shapes) > MAX_ELEMENTS:
            raise Unsuitable
        arrays = [np.asarray(offset + scale * self.numbers.standard_normal(each), self.dtype) for each in shapes]
        tensor = Tensor(f"x{len(self.inputs)}", [[array] * len(NOISE_SIGNS) for array in arrays])
        names = ["_".join(map(str, ("n", *sizes))) for sizes in zip(*shapes)]
        declared = [
            size if isinstance(size, int) and not self.chance(0.1) else self.pick(name, name, None)
            for size, name in zip(shape, names)
        ]
        self.ports.append(_port(tensor.name, self.dtype, declared))
        self.inputs.append(tensor)
        return tensor

    def weights(self, shape, scale=1.0, offset=0.0):
        """Usually a constant, if its shape allows."""
        if not all(isinstance(size, int) for size in shape) or self.chance(0.12):
            return self.input(shape, scale, offset)
        return self.constant(offset + scale * self.numbers.standard_normal(shape))

    def add(self, operator, *operands, outputs=1, captured=(), **attributes):
        """Appends a node and returns its outputs, or raises `Unsuitable`. A plain number becomes a constant."""
        operands = [self.constant(each) if isinstance(each, int | float) else each for each in operands]
        names = [f"v{len(self.nodes)}_{index}" for index in range(outputs)]
        node = helper.make_node(operator, [each.name if each else "" for each in operands], names, **attributes)
        read = [each for each in (*operands, *captured) if each]
        by_feed = [self._evaluate(node, read, feed) for feed in range(FEEDS)]
        tensors = [Tensor(name, list(arrays)) for name, *arrays in zip(names, *by_feed)]
        self.nodes.append(node)
        self.results += tensors
        finite = [each for each in tensors if all(np.isfinite(array).all() for array in each.exact)]
        self.floats += [each for each in finite if each.dtype == self.dtype]
        return tensors[0] if outputs == 1 else tensors

    def _evaluate(self, node, operands, feed):
        feeds = [
            {each.name: each.arrays[feed][version] for each in operands if not each.is_constant}
            for version in range(len(NOISE_SIGNS))
        ]
        try:
            with warnings.catch_warnings(action="ignore"):
                by_version = list(map(_oracle(node, operands, feed), feeds))
        except Exception as error:  # each oracle has its own kinds of refusal
            raise Unsuitable from error
        return [self._with_noise(versions) for versions in zip(*by_version)]

    def _with_noise(self, versions):
        exact = versions[0]
        is_float = exact.dtype.kind == "f"
        drift = MAX_DRIFT * _magnitude(exact) if is_float else 0
        if exact.size > MAX_ELEMENTS or not all(np.allclose(each, exact, rtol=0, atol=drift) for each in versions):
            raise Unsuitable
        if not is_float:
            return list(versions)
        if not (_magnitude(exact) == 0 or 1e-2 < _magnitude(exact) < 1e6):
            raise Unsuitable  # in an activation's tail, only the absolute error is small
        noise = NOISE * _magnitude(exact) * self.numbers.uniform(0.5, 1, exact.shape)
        noise *= self.numbers.choice([-1, 1], exact.shape)
        return [np.asarray(each + sign * noise, exact.dtype) for each, sign in zip(versions, NOISE_SIGNS)]

    def finish(self):
        """The model, its feeds, and the outputs for each. What nothing reads is an output, and so are a few others."""
        read = {name for node in self.nodes for name in node.input}
        outputs = [each for each in self.results if each.name not in read or self.chance(0.05)]
        model = _model(self.nodes, self.ports, [each.name for each in outputs], self.constants)
        feeds = [{each.name: each.exact[feed] for each in self.inputs} for feed in range(FEEDS)]
        return model, feeds, [[each.exact[feed] for each in outputs] for feed in range(FEEDS)]
