"""Random nests of branches and loops over vectors, whose values share memory in every way that the plan allows."""

import itertools
import os
import random

import numpy as np
import pytest
from sketches import sketch
from support import check, normal

CONSTANTS = {name: np.int64([number]) for name, number in dict(zero=0, one=1, end=2**62, flat=-1).items()}
STEPS = [
    "# = Sin($a)",
    "# = Identity($a)",
    "# = Concat<axis=0>($a, $b)",
    "# = Concat<axis=0>($a, x)",
    "#s = Neg(x) # = Concat<axis=0>(#s, $a)",
    "#s = Slice($a, one, end) # = Concat<axis=0>(#s, pad)",
    "#s = Slice($a, zero, one) # = Add($b, #s)",
    "#s = ReduceMax($a) #t = Mul($b, half) # = Sub(#t, #s)",
    "#m = Greater($a, cut) #k = Compress($a, #m) # = Concat<axis=0>(#k, pad)",
]


class Writer:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), itertools.count()

    def names(self, count):
        return [f"v{next(self.numbers)}_" for _ in range(count)]

    def pick(self, known):
        return self.random.choice(known[-3:] if self.random.random() < 0.7 else known)

    def block(self, known, depth, count):
        """Statements, and the names of their results."""
        known, lines = list(known), []
        for _ in range(self.random.randint(0, 3) if depth else 5):
            write = (
                self.random.choice([self.step] * (2 + 2 * depth) + [self.branch, self.loop]) if depth < 3 else self.step
            )
            line, results = write(known, depth + 1)
            lines.append(line)
            known += results
        results = self.names(count)
        lines += [f"{name} = Identity({self.pick(known)})" for name in results]
        return " ".join(lines), results

    def step(self, known, depth):
        (name,) = self.names(1)
        line = self.random.choice(STEPS).replace("#", name)
        return line.replace("$a", self.pick(known)).replace("$b", self.pick(known)), [name]

    def branch(self, known, depth):
        results = self.names(self.random.randint(1, 2))
        first, second = (self.block(known, depth, len(results)) for _ in range(2))
        arms = [f"arm () => ({declared(outputs)}) {{ {body} }}" for body, outputs in (first, second)]
        condition = self.random.choice(["p", "q"])
        return f"{', '.join(results)} = If({condition}) <then_branch = {arms[0]}, else_branch = {arms[1]}>", results

    def loop(self, known, depth):
        count = self.random.randint(1, 3)
        results, carried, (name,) = self.names(count), self.names(count), self.names(1)
        body, outputs = self.block(known + carried, depth, count)
        initial = ", ".join(self.pick(known) for _ in carried)
        line = f"""{", ".join(results)}, {name}s = Loop(n, "", {initial})
            <body = b (int64 {name}i, bool {name}c, {declared(carried)})
            => (bool {name}d, {declared(outputs)}, float[1] {name}t)
            {{ {name}d = Identity({name}c) {body} {name}t = ReduceMin({self.pick(carried + outputs)}) }}>
            {name}f = Reshape({name}s, flat) {name} = Concat<axis=0>({name}f, pad)"""
        return line, [name, *results]


def declared(names):
    return ", ".join(f"float[?] {name}" for name in names)


@pytest.mark.parametrize("seed", range(int(os.environ.get("BBRT_EXAMPLES", 30))))
def test_random_control_flow(seed):
    body, results = Writer(seed).block(["x"], 0, 3)
    numbers = {"pad": np.float32([0.25]), "half": np.float32(0.5), "cut": np.float32(0.123)}
    inputs = f"float[{'m' if seed % 3 else 20}] x, bool p, bool q, int64 n"
    proto = sketch(inputs, f"{body} y = Concat<axis=0>({', '.join(results)})", CONSTANTS | numbers)
    cases = zip([True, False, True, False], [True, True, False, False], [2, 1, 0, 3], [20, 50, 3, 20])
    feeds = [dict(x=normal(m if seed % 3 else 20), p=np.array(p), q=np.array(q), n=np.array(n)) for p, q, n, m in cases]
    check(proto, *feeds, tolerance=1e-4)
