"""Decoders of one layer, in each form that exporters write, and a plain loop over ONNX Runtime to compare with."""

import numpy as np
import onnx
from support import normal, session, with_constants

VOCABULARY, CONTEXT, SWITCH = 50, 40, 12
PORTS = """(int64[b,n] input_ids, int64[b,t] attention_mask, float[b,2,p,16] past_key, float[b,2,p,16] past_value {})
    => (float[b,n,50] logits, float[b,2,t,16] present_key, float[b,2,t,16] present_value)"""
GROUPED = """x = Gather(table, input_ids) qkv = MatMul(x, projection)
    seen = ReduceSum<keepdims=0>(attention_mask, ones) last = Sub(seen, one) lengths = Cast<to=6>(last)
    shape = Shape(attention_mask) length = Gather(shape, one) total = Cast<to=6>(length) {tables}
    y, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2, do_rotary=1 {more}>
        (qkv, "", "", past_key, past_value, lengths, total, {cosines}, sines)
    logits = MatMul(y, head)"""
LONG_TABLES = """is_long = Greater(length, switch) chosen = If(is_long)
    <then_branch = a () => (r) { r = Neg(cosines) }, else_branch = e () => (s) { s = Identity(cosines) }>"""
APPENDED = "present_key = Concat<axis=2>(past_key, k) present_value = Concat<axis=2>(past_value, v)"
MERGED = """present_key, present_value = If(use_cache_branch) <then_branch = a () => (ak, av) {
    ak = Concat<axis=2>(past_key, k) av = Concat<axis=2>(past_value, v) },
    else_branch = e () => (ek, ev) { ek = Identity(k) ev = Identity(v) }>"""
SPELLED = """e = Gather(table, input_ids) at = Gather(places, position_ids) x = Add(e, at) qkv = MatMul(x, projection)
    parts = Reshape(qkv, by_head) heads = Transpose<perm=[0,2,1,3]>(parts) q, k, v = Split<axis=1, num_outputs=3>(heads)
    {cache} turned = Transpose<perm=[0,1,3,2]>(present_key) scores = MatMul(q, turned)
    key_places = CumSum(attention_mask, one) keys = Unsqueeze(key_places, key_axes)
    queries = Unsqueeze(position_ids, query_axes) next = Add(queries, one) is_earlier = LessOrEqual(keys, next)
    mask = Unsqueeze(attention_mask, key_axes) is_real = Cast<to=9>(mask) allowed = And(is_earlier, is_real)
    masked = Where(allowed, scores, lowest) weights = Softmax(masked) mixed = MatMul(weights, present_value)
    back = Transpose<perm=[0,2,1,3]>(mixed) y = Reshape(back, merged) logits = MatMul(y, head)"""
FORMS = {
    "grouped": ("", GROUPED.format(tables="", more="", cosines="cosines")),
    "sliding": ("", GROUPED.format(tables="", more=", local_window_size=4, sliding_window_cache=1", cosines="cosines")),
    "long": ("", GROUPED.format(tables=LONG_TABLES, more="", cosines="chosen")),
    "spelled": (", int64[b,n] position_ids", SPELLED.format(cache=APPENDED)),
    "merged": (", int64[b,n] position_ids, bool[1] use_cache_branch", SPELLED.format(cache=MERGED)),
}


def toy_decoder(form):
    inputs, body = FORMS[form]
    header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
    ports = PORTS.format(inputs)
    if form == "sliding":
        ports = ports.replace(",p,", ",past_sliding_length,").replace(",t,16", ",past_sliding_length,16")
    model = onnx.parser.parse_model(f"{header} toy {ports} {{ {body} }}")
    angles = normal(CONTEXT, 8, seed=5)
    constants = {
        "table": normal(VOCABULARY, 32, seed=1),
        "places": normal(CONTEXT, 32, seed=2),
        "projection": normal(32, 96, seed=3) / 6,
        "head": normal(32, VOCABULARY, seed=4),
        "cosines": np.cos(angles),
        "sines": np.sin(angles),
        "lowest": np.float32(-1e30),
    }
    whole = {"one": 1, "ones": [1], "switch": SWITCH, "by_head": [0, 0, 6, 16], "merged": [0, 0, 32]}
    whole |= {"key_axes": [1, 2], "query_axes": [1, 3]}
    constants |= {name: np.int64(value) for name, value in whole.items()}
    return with_constants(model, **{name: value for name, value in constants.items() if name in body})


def feed_for(runner, ids, past=0, head_size=16, window=4):
    """Every input for one row. The caches are as they are before any token."""
    total, feed = past + len(ids), {}
    for port in runner.get_inputs():
        if port.name == "input_ids":
            feed[port.name] = np.array([ids], np.int32 if "int32" in port.type else np.int64)
        elif port.name == "attention_mask":
            feed[port.name] = np.ones((1, total), np.int64)
        elif port.name == "position_ids":
            feed[port.name] = np.tile(np.arange(past, total), [3, 1, 1] if len(port.shape) == 3 else [1, 1])
        elif port.name == "use_cache_branch":
            feed[port.name] = np.array([past > 0])
        else:
            sizes = {"kv_cache_dim": head_size, "past_sliding_length": window}
            shape = [size if isinstance(size, int) else sizes.get(size, 0) for size in port.shape[1:]]
            feed[port.name] = np.zeros([1, *shape], np.float32)
    return feed


class Reference:
    """ONNX Runtime on the whole text each time, so that it shares no handling of caches with `Decoder`."""

    def __init__(self, model, **sizes):
        self.runner, self.sizes = session(model), sizes

    def logits(self, text):
        return self.runner.run(["logits"], feed_for(self.runner, text, **self.sizes))[0][0, -1]

    def greedy(self, prompt, count):
        text = list(prompt)
        for _ in range(count):
            text.append(int(self.logits(text).argmax()))
        return text[len(prompt) :]
