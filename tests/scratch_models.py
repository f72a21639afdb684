"""Long chains of the steps that start a new stretch. Each maps a vector `v0` to the next, and so on."""

import numpy as np
from sketches import sketch

CONSTANTS = {
    "low": np.float32(-9),
    "zero": np.int64([0]),
    "one": np.int64([1]),
    "end": np.int64([2**62]),
    "flat": np.int64([-1]),
}


def branch(first, second, result):
    return f"""{result} = If(c) <then_branch = a () => (float[?] {result}a) {{ {first.replace("#", result + "a")} }},
        else_branch = b () => (float[?] {result}b) {{ {second.replace("#", result + "b")} }}>"""


def loop(body, initial, result):
    """In the body, @ is the carried value and # the next."""
    body = body.replace("@", f"{result}v").replace("#", f"{result}w")
    return f"""{result} = Loop(n, "", {initial}) <body = b (int64 {result}i, bool {result}c, float[?] {result}v)
        => (bool {result}d, float[?] {result}w) {{ {result}d = Identity({result}c) {body} }}>"""


def mixed(x, result):
    """Three passes that cannot be fused."""
    return f"{result}1 = Softmax({x}) {result}2 = CumSum({result}1, axis) {result} = Add({result}2, {x})"


def scan(x, y):
    return f"""{y}s = Loop(two, "") <body = b (int64 {y}i, bool {y}c) => (bool {y}d, float[?] {y}t) {{
        {y}d = Identity({y}c) {y}t = Slice({x}, zero, half) }}> {y} = Reshape({y}s, flat)"""


STEPS = {
    "ifs": lambda x, y: branch(mixed(x, "#"), f"# = Neg({x})", y),
    "ifs of one step": lambda x, y: branch(f"# = Sin({x})", f"# = Neg({x})", y),
    "ifs that pass it on": lambda x, y: branch(f"# = Identity({x})", f"# = Neg({x})", y),
    "loops of one step": lambda x, y: loop("# = Sin(@)", x, y),
    "bare compress": lambda x, y: f"{y}m = Greater({x}, low) {y} = Compress({x}, {y}m)",
    "ifs that change the size": lambda x, y: branch(
        f"#1 = Slice({x}, one, end) # = Sin(#1)", f"#1 = Cos({x}) # = Concat<axis=0>(#1, pad)", y
    ),
    "loops": lambda x, y: loop(mixed("@", "#"), x, y),
    "loops that change the size": lambda x, y: loop("#1 = Slice(@, one, end) # = Sin(#1)", x, y),
    "loops that append": lambda x, y: loop("# = Concat<axis=0>(@, pad)", x, y),
    "scans": scan,
    "compress": lambda x, y: f"{y}m = Greater({x}, low) {y}k = Compress({x}, {y}m) {y} = Sin({y}k)",
    "nonzero": lambda x, y: (
        f"{y}m = Greater({x}, low) {y}p = NonZero({y}m) {y}q = Reshape({y}p, flat) {y} = Gather({x}, {y}q)"
    ),
    "top k": lambda x, y: (
        f"{y}m = ReduceMax({x}) {y}c = Cast<to=7>({y}m) {y}z = Mul({y}c, zero) {y}k = Add({y}z, one)"
        f" {y}t, {y}p = TopK({x}, {y}k) {y}s = Softmax({x}) {y}u = Add({y}s, {y}t) {y} = Sub({x}, {y}u)"
    ),
    "nested": lambda x, y: branch(
        loop(branch(mixed(f"{y}av", "#"), f"# = Neg({y}av)", f"{y}aw"), x, f"{y}a"), f"# = Neg({x})", y
    ),
}


def chain(kind, length, size, shape="m"):
    """A model and a feed."""
    body = " ".join(
        STEPS[kind](f"v{index}", f"v{index + 1}_") + f" v{index + 1} = Identity(v{index + 1}_)"
        for index in range(length)
    )
    constants = CONSTANTS | {
        "axis": np.int64(0),
        "two": np.int64(2),
        "half": np.int64([size // 2]),
        "pad": np.float32([1]),
    }
    proto = sketch(f"float[{shape}] v0, bool c, int64 n", body, constants)
    x = np.random.default_rng(0).random(size, np.float32)
    return proto, {"v0": x, "c": np.array(True), "n": np.array(2)}
