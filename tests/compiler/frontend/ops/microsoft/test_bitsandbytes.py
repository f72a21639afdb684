import numpy as np
import pytest
from microsoft_support import compare, microsoft
from support import check, normal, peer


def operands(rows, depth, columns, block):
    random, count = np.random.default_rng(0), depth * columns
    return [normal(*rows, depth), random.integers(256, size=-(-count // 2), dtype=np.uint8), normal(-(-count // block))]


@pytest.mark.parametrize("quant_type", [0, 1])
@pytest.mark.parametrize(("depth", "columns", "block"), [(16, 1, 16), (7, 5, 16), (96, 40, 64), (256, 130, 64)])
@pytest.mark.parametrize("rows", [[1], [3], [2, 11]])
def test_products(rows, depth, columns, block, quant_type):
    attributes = {"K": depth, "N": columns, "block_size": block, "quant_type": quant_type}
    compare("MatMulBnb4", operands(rows, depth, columns, block), constants=[1, 2], **attributes)


def test_weights_that_are_inputs_and_not_transposed():
    """ONNX Runtime transposes them whatever transB says, against its schema, so it only supplies the weights."""
    x, stored = normal(3, 5), operands([3], 32, 5, 16)[1:]
    attributes = {"K": 32, "N": 5, "block_size": 16, "quant_type": 1}
    (weights,) = peer(*microsoft("MatMulBnb4", [np.eye(32, dtype=np.float32), *stored], **attributes))
    check(*microsoft("MatMulBnb4", [x, *stored], open_axes=True, transB=0, **attributes), expected=[x @ weights.T])
