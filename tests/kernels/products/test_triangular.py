import numpy as np
import pytest
from guarded import run_guarded
from support import assert_close, normal

from bbrt.errors import Error

SIZES = pytest.mark.parametrize("size", [0, 1, 3, 4, 17, 35])
DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def positive_definite(size, dtype):
    roots = normal(2, size, 3 * size, dtype=dtype)
    return roots @ roots.mT


@SIZES
@DTYPES
def test_cholesky_reads_only_the_lower_triangle(size, dtype):
    a = positive_definite(size, dtype)
    found = run_guarded("triangular.cholesky", a, x=np.where(np.tri(size), a, np.nan))
    assert_close(found, np.linalg.cholesky(a).mT, 100 * np.finfo(dtype).eps)


@SIZES
@DTYPES
@pytest.mark.parametrize("columns", [0, 1, 5, 67])
@pytest.mark.parametrize("lower", [0, 1])
def test_solve_reads_only_its_triangle(size, dtype, columns, lower):
    a, b = np.linalg.cholesky(positive_definite(size, dtype), upper=not lower), normal(2, size, columns, dtype=dtype)
    found = run_guarded("triangular.solve", b, a=np.where(a == 0, np.nan, a).copy(), b=b, lower=lower)
    assert_close(found, np.linalg.solve(a, b), 100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("corner", [0, -1, np.nan, np.inf])
def test_a_matrix_that_is_not_positive_definite(corner):
    a = np.diag([1.0, corner])[None]
    with pytest.raises(Error, match="not positive definite"):
        run_guarded("triangular.cholesky", a, x=a)


def test_operands_must_agree():
    with pytest.raises(Error, match="do not agree"):
        run_guarded("triangular.cholesky", normal(1, 2, 3), x=normal(1, 2, 3))
    with pytest.raises(Error, match="do not agree"):
        run_guarded("triangular.solve", normal(1, 3, 1), a=normal(1, 2, 2), b=normal(1, 3, 1), lower=True)
