import numpy as np
import pytest
from guarded import run_guarded, scattered

from bbrt.errors import RunError

TYPES = [np.uint8, np.int16, np.float32, np.int64, np.complex128]  # one of each size
SIZES = [0, 1, 1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 33, 70]


def numbered(shape, dtype):
    values = np.arange(np.prod(shape, dtype=int)).reshape(shape) % 32749
    return np.asarray(
        values * (1 + 2j) if dtype is np.complex128 else values % 251 if dtype is np.uint8 else values, dtype
    )


def check_copy(source, target):
    np.testing.assert_array_equal(run_guarded("movement.copy", target, x=source), np.broadcast_to(source, target.shape))


@pytest.mark.parametrize("dtype", TYPES)
def test_copies_between_random_strides_and_broadcasts(dtype):
    random = np.random.default_rng(0)
    for _ in range(150):
        shape = tuple(random.choice(SIZES, random.integers(0, 5)))
        if np.prod(shape) > 40_000:
            continue
        source_shape = [1 if random.random() < 0.2 else size for size in shape][random.choice([0, 0, 0, 1]) :]
        check_copy(scattered(numbered(source_shape, dtype), random), scattered(np.zeros(shape, dtype), random))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.int64])
@pytest.mark.parametrize(
    "shape", [(16, 16), (17, 31), (2, 99), (4, 99), (3, 9000), (9000, 3), (130, 257), (33, 1025), (20, 4100)]
)
def test_transposes(dtype, shape):
    check_copy(numbered(shape, dtype).T, np.zeros(shape[::-1], dtype))
    check_copy(numbered(shape, dtype), np.zeros(shape[::-1], dtype).T)


@pytest.mark.parametrize("channels", [1, 3])
def test_shuffles_pixels(channels):
    source = numbered((5, 70, 2, 2, channels), np.float32).transpose(0, 2, 1, 3, 4)
    check_copy(source, np.zeros(source.shape, np.float32))


@pytest.mark.parametrize("columns", [*range(1, 35), 255, 256, 257, 8191, 8193])
def test_copies_rows_of_every_tail(columns):
    check_copy(numbered((3, columns + 2), np.float32)[:, :columns], np.zeros((3, columns + 1), np.float32)[:, :columns])


def test_copies_at_the_highest_rank():
    check_copy(numbered((2,) * 16, np.int16).T, np.zeros((2,) * 16, np.int16))


def test_keeps_the_bits_of_nan():
    source = (np.arange(32 * 32, dtype=np.uint32) + 0x7F800001).view(np.float32).reshape(32, 32).T
    assert run_guarded("movement.copy", np.zeros((32, 32), np.float32), x=source).tobytes() == source.tobytes()


@pytest.mark.parametrize("source", [np.zeros(3, np.float32), np.zeros((2, 4), np.float32), np.zeros(4, np.int32)])
def test_refuses_operands_that_disagree(source):
    with pytest.raises(RunError, match="do not agree"):
        run_guarded("movement.copy", np.zeros(4, np.float32), x=source)


def test_writes_sizes():
    assert run_guarded("movement.sizes", np.zeros(3, np.int64), sizes=[5, -1, 2**40]).tolist() == [5, -1, 2**40]
    with pytest.raises(RunError, match="do not agree"):
        run_guarded("movement.sizes", np.zeros(2, np.int64), sizes=[1, 2, 3])
