"""A small transformer encoder in ONNX's text format, with a choice of masks and of what follows the layers."""

import numpy as np
from support import normal, parse, with_constants

WIDTH = 16
MASKS = {
    "lowest": "hidden = Sub(one, keys) bias = Mul(hidden, lowest)",
    "10000": "hidden = Sub(keys, one) far = Constant<value_float=10000.0>() bias = Mul(hidden, far)",
    "soft": "bias = Sub(keys, one)",
    "pairs": "queries = Transpose<perm=[0, 1, 3, 2]>(keys) pairs = Mul(keys, queries) hidden = Sub(one, pairs)"
    "bias = Mul(hidden, lowest)",
}
HEADS = {
    "states": "y = Identity(x2)",
    "first": "first = Gather<axis=1>(x2, zero) y = MatMul(first, w0)",
    "last": "logits = MatMul(x2, w0) y = Gather<axis=1>(logits, last)",
    "mean": "masked = Mul(x2, column) y = ReduceSum(masked, axis1)",
    "max": "real = Cast<to=9>(column) masked = Where(real, x2, lowest) y = ReduceMax(masked, axis1)",
    "product": "row = Unsqueeze(flags, axis1) y = MatMul(row, x2)",
    "unmasked": "y = ReduceMean(x2, axis1)",
    "last_real": "count = ReduceSum(attention_mask, axis1) index = Add(count, last)"
    "y = GatherND<batch_dims=1>(x2, index)",
}


def _layer(n, product):
    return f"""
        {product(f"q{n}", f"x{n}", "w0")} {product(f"k{n}", f"x{n}", "w1")} {product(f"v{n}", f"x{n}", "w2")}
        qs{n} = Reshape(q{n}, split) ks{n} = Reshape(k{n}, split) vs{n} = Reshape(v{n}, split)
        qh{n} = Transpose<perm=[0, 2, 1, 3]>(qs{n}) kh{n} = Transpose<perm=[0, 2, 3, 1]>(ks{n})
        vh{n} = Transpose<perm=[0, 2, 1, 3]>(vs{n})
        scores{n} = MatMul(qh{n}, kh{n}) biased{n} = Add(scores{n}, bias) weights{n} = Softmax(biased{n})
        mixed{n} = MatMul(weights{n}, vh{n}) tokens{n} = Transpose<perm=[0, 2, 1, 3]>(mixed{n})
        merged{n} = Reshape(tokens{n}, merge) {product(f"out{n}", f"merged{n}", "w3")}
        sum{n} = Add(out{n}, x{n}) x{n + 1} = LayerNormalization(sum{n}, gain)"""


def plain_product(y, x, w):
    return f"{y} = MatMul({x}, {w})"


def flat_product(y, x, w):
    return f"{y}s = Shape({x}) {y}f = Flatten<axis=2>({x}) {y}g = Gemm({y}f, {w}) {y} = Reshape({y}g, {y}s)"


def int8_product(y, x, w):
    return f"""{y}q, {y}s, {y}z = DynamicQuantizeLinear({x}) {y}i = MatMulInteger({y}q, {w}_bytes, {y}z)
        {y}f = Cast<to=1>({y}i) {y}t = Mul({y}s, step) {y} = Mul({y}f, {y}t)"""


def encoder(head="states", mask="lowest", product=plain_product, ids="b, s", mask_axes="b, s"):
    model = parse(
        f"""(int64[{ids}] input_ids, int64[{mask_axes}] attention_mask) => (y)
        <int64[4] split = {{0, 0, 2, {WIDTH // 2}}}, int64[3] merge = {{0, 0, {WIDTH}}}, int64[1] axis1 = {{1}},
         int64[1] axis2 = {{2}}, int64[2] axes = {{1, 2}}, int64 zero = {{0}}, int64 last = {{-1}},
         float one = {{1}}, float lowest = {{-1e38}}, float step = {{0.01}}> {{
            flags = Cast<to=1>(attention_mask) keys = Unsqueeze(flags, axes) column = Unsqueeze(flags, axis2)
            x0 = Gather(table, input_ids) {MASKS[mask]} {_layer(0, product)} {_layer(1, product)} {HEADS[head]}
        }}"""
    )
    weights = {f"w{n}": 0.2 * normal(WIDTH, WIDTH, seed=n) for n in range(4)}
    weights |= {f"{name}_bytes": (100 * w).clip(-60, 60).astype(np.int8) for name, w in weights.items()}
    return with_constants(model, table=normal(50, WIDTH), gain=normal(WIDTH), **weights)


def feed_of(mask):
    mask = np.asarray(mask, np.int64)
    return {"input_ids": np.random.default_rng(0).integers(0, 50, mask.shape), "attention_mask": mask}


PADDED = np.arange(60) < np.array([[3], [60], [1], [50]])
HOLED = PADDED & (np.arange(60) % 3 != 1)
FEEDS = [feed_of(mask) for mask in (PADDED, HOLED, PADDED[:, ::-1], 0 * PADDED, PADDED | True, -1 * PADDED, [[1]])]
