"""Random graphs, optimised and not, against an oracle. BBRT_EXAMPLES and BBRT_SEED make longer and other runs."""

import os
from collections import Counter

import onnx
from growing import TOLERANCE
from growth_steps import grow
from hypothesis import HealthCheck, given, note, seed, settings, strategies
from support import assert_close

import bbrt

REWRITTEN = ("Conv", "MatMul", "Gemm", "Softmax", "Transpose", "Reshape", "Concat", "Gather", "Pad", "If", "Loop")
EXAMPLES = int(os.environ.get("BBRT_EXAMPLES", "250"))


def test_random_graphs(tmp_path):
    """A step that the oracle refuses is left out, so a broken oracle shows only as operators that never appear."""
    counts = Counter()

    @seed(int(os.environ.get("BBRT_SEED", "0")))
    @settings(max_examples=EXAMPLES, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(strategies.randoms(use_true_random=False))
    def each_graph(random):
        model, feeds, expected = grow(random)
        counts.update(node.op_type for node in model.graph.node)
        compare(model, feeds, expected, tmp_path)

    each_graph()
    print(counts)
    assert len(counts) >= 50 and counts.total() >= 4 * EXAMPLES
    assert all(counts[operator] for operator in REWRITTEN)


def compare(model, feeds, expected, tmp_path):
    note(onnx.printer.to_text(model))
    note([{name: array.shape for name, array in feed.items()} for feed in feeds])
    optimized, plain = (bbrt.compile(model, optimize=optimize, threads=2) for optimize in (True, False))
    optimized.save(tmp_path / "model.bbrt")
    recompiled = bbrt.compile(tmp_path / "model.bbrt")  # from the graph in the file, which points into packed weights
    for feed, wanted in zip(feeds, expected):
        results = (each.run(feed).values() for each in (optimized, plain, recompiled))
        for fast, slow, again, right in zip(*results, wanted, strict=True):
            assert_close(slow, right, TOLERANCE)
            assert_close(fast, right, TOLERANCE)
            assert_close(fast, slow, TOLERANCE)
            assert_close(again, right, TOLERANCE)
        for port, right in zip(optimized.outputs, wanted):
            assert_close(optimized.run(feed, [port.name])[port.name], right, TOLERANCE)
