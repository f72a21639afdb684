import numpy as np
import pytest
from guarded import run_guarded, scattered

from bbrt.errors import RunError
from bbrt.kernels.products.tile import PANEL
from bbrt.kernels.sequences.recurrent import ACTIVATIONS

ALPHA, BETA = 0.3, 0.6
FUNCTIONS = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "affine": lambda x: ALPHA * x + BETA,
    "leakyrelu": lambda x: np.where(x < 0, ALPHA * x, x),
    "thresholdedrelu": lambda x: np.where(x < ALPHA, 0, x),
    "scaledtanh": lambda x: ALPHA * np.tanh(BETA * x),
    "hardsigmoid": lambda x: np.clip(ALPHA * x + BETA, 0, 1),
    "elu": lambda x: np.where(x < 0, ALPHA * np.expm1(x), x),
    "softsign": lambda x: x / (1 + abs(x)),
    "softplus": lambda x: np.log1p(np.exp(x)),
}


def step(x, weights, bias, hidden, cell, peepholes, names, variant, clip):
    f, g, h = (FUNCTIONS[name] for name in names)
    product = hidden @ weights + bias
    total = x + product

    def bound(gate):
        return np.clip(gate, -clip, clip)

    if len(x) == 1:
        return f(bound(total[0])), cell
    if len(x) == 3:
        update, reset = f(bound(total[:2]))
        candidate = g(bound(x[2] + (reset * product[2] if variant else (reset * hidden) @ weights[2] + bias[2])))
        return (1 - update) * candidate + update * hidden, cell
    enter = f(bound(total[0] + peepholes[0] * cell))
    forget = 1 - enter if variant else f(bound(total[2] + peepholes[2] * cell))
    cell = forget * cell + enter * g(bound(total[3]))
    return f(bound(total[1] + peepholes[1] * cell)) * h(cell), cell


def check(gates, dtype, size, lengths, names=("sigmoid", "tanh", "tanh"), variant=False, clip=np.inf):
    random = np.random.default_rng(size)
    steps, batch, padding = 4, len(lengths), -size % PANEL
    x, weights, bias, hidden, cell, peepholes = (
        random.uniform(-1, 1, shape).astype(dtype)
        for shape in [(steps, batch, 2, gates, size), (2, gates, size, size), (2, gates, size), (2, batch, size),
                      (2, batch, size), (2, 3, size)]
    )  # fmt: skip
    weights /= size**0.5
    panels = np.pad(weights, [(0, 0)] * 3 + [(0, padding)]).reshape(2, gates, size, -1, PANEL).swapaxes(2, 3)
    inputs = dict(
        x=scattered(x.reshape(steps, batch, 2, gates * size), random, 1),
        weights=panels.reshape(2, -1, size, PANEL).copy(),
        bias=np.pad(bias, [(0, 0), (0, 0), (0, padding)]),
        hidden=hidden,
        cell=cell,
        peepholes=peepholes if gates == 4 else np.zeros((), dtype),
        lengths=np.array(lengths, np.int64),
    )
    expected = [np.zeros((steps, batch, 2, size), dtype), np.zeros_like(hidden), np.zeros_like(cell)]
    activations = [dict(kind=ACTIVATIONS[name], alpha=ALPHA, beta=BETA) for name in names * 2]
    parameters = dict(gates=gates, reverse=False, variant=variant, clip=clip, activations=activations)
    results = run_guarded("recurrent.sequence", dict(zip(["y", "hidden", "cell"], expected)), **inputs, **parameters)
    for side, row in np.ndindex(2, batch):
        state = hidden[side, row], cell[side, row]
        for time in range(lengths[row])[:: 1 - 2 * side]:
            state = step(x[time, row, side], weights[side], bias[side], *state, peepholes[side], names, variant, clip)
            expected[0][time, row, side] = expected[1][side, row] = state[0]
            expected[2][side, row] = state[1]
    for result, wanted in zip(results, expected):
        np.testing.assert_allclose(result, wanted, rtol=0, atol=50 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("gates", [1, 3, 4])
@pytest.mark.parametrize(("size", "lengths"), [(1, [4]), (16, []), (21, [4, 0, 2]), (70, [3]), (5, [1, 4, 3] * 9)])
def test_cells(gates, dtype, size, lengths):
    check(gates, dtype, size, lengths)
    check(gates, dtype, size, lengths, variant=True, clip=0.7)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name, dtype):
    check(4, dtype, 7, [3], ("sigmoid", name, name))


@pytest.mark.parametrize("length", [-1, 5])
def test_a_length_out_of_range_is_named(length):
    with pytest.raises(RunError, match=f"sequence_lens holds {length}, but the sequence has 4 steps"):
        check(4, "float32", 3, [length])
