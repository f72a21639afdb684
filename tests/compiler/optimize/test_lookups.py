import numpy as np
import pytest
from support import check, kernels_of, normal, parse, with_constants

import bbrt

IDS = {"ids": np.array([[0, 4, 2], [-1, 5, -6]])}
ONE_HOT = "u = Unsqueeze(ids, last) e = Equal(u, numbers) h = Cast<to = 1>(e)"


def product_of(one_hot, rest="y = Identity(p)", **constants):
    model = parse(f"(int64[n, 3] ids) => (y) {{ {one_hot} p = MatMul(h, w) {rest} }}")
    defaults = {"last": [-1], "numbers": np.arange(5), "w": normal(5, 20), "depth": 5, "values": np.float32([0, 1])}
    return with_constants(model, **(defaults | constants))


@pytest.mark.parametrize("one_hot", [ONE_HOT, "h = OneHot(ids, depth, values)"])
def test_a_one_hot_product_is_a_lookup(one_hot):
    kernels = kernels_of(check(product_of(one_hot, "a = Add(p, b) y = Tanh(a)", b=normal(20)), IDS))
    assert "dense.product" not in kernels
    assert kernels[-1] == "gather.take"


@pytest.mark.parametrize(
    ("one_hot", "constants"),
    [
        (ONE_HOT, {"numbers": np.array([0, 1, 2, 2, 4])}),
        (ONE_HOT, {"numbers": np.arange(15).reshape(3, 5)}),
        (ONE_HOT, {"w": np.float32([[np.inf], [1], [2], [3], [4]])}),
        ("h = OneHot(ids, depth, values)", {"values": np.float32([1, 0])}),
        ("h = OneHot<axis = 1>(ids, depth, values)", {"w": normal(3, 2)}),
    ],
)
def test_near_misses_stay_products(one_hot, constants):
    assert "dense.product" in kernels_of(check(product_of(one_hot, **constants), IDS))


@pytest.mark.parametrize("rest", ["y = Add(p, b)", "t = Tanh(p) y = Add(t, p)"])
def test_work_that_does_not_belong_to_the_table_stays(rest):
    assert kernels_of(check(product_of(ONE_HOT, rest, b=normal(3, 20)), IDS))[-1] == "elementwise.chain"


@pytest.mark.parametrize("head", ["transposed", "copied", "different"])
def test_tied_weights_are_held_once(head, tmp_path):
    table = normal(4099, 64)
    copy = table.T.copy()
    copy[-1, -1] += head == "different"
    weights = "w = Transpose(table)" if head == "transposed" else "w = Identity(copy)"
    model = parse(f"(int32[n] ids) => (x, y) {{ x = Gather(table, ids) {weights} y = MatMul(x, w) }}")
    stored = {} if head == "transposed" else {"copy": copy}
    compiled = check(with_constants(model, table=table, **stored), {"ids": np.int32([0, 4098, -17])})
    compiled.save(tmp_path / "tied.bbrt")
    assert round((tmp_path / "tied.bbrt").stat().st_size / table.nbytes) == 1 + (head == "different")
    with pytest.raises(bbrt.RunError, match="index 4099 is out of range"):
        compiled(np.int32([4099]))
