import numpy as np
import pytest
from onnx import TensorProto
from support import check, parse, single

import bbrt


def strings(items):
    return np.array(items, object)


TEXTS = strings([["One  two, three.", "", "caf\xe9 \u20acx"], ["a,b", " a b c d ", "twenty-one"]])


@pytest.mark.parametrize(
    ("x", "to", "expected"),
    [
        (
            np.float32([0.1, -3, 1e10, np.inf, -np.inf, np.nan]),
            "STRING",
            ["0.1", "-3", "10000000000", "INF", "-INF", "NaN"],
        ),
        (np.float64([1 / 3]), "STRING", ["0.3333333333333333"]),
        (np.uint64([2**64 - 1]), "STRING", ["18446744073709551615"]),
        (np.array([True, False]), "STRING", ["1", "0"]),
        (strings(["1e-5", "+inf", "-INF", "nAn", "3"]), "FLOAT", np.float32([1e-5, np.inf, -np.inf, np.nan, 3])),
        (strings(["9007199254740993", "-100.5", "1E3"]), "INT64", np.int64([2**53 + 1, -100, 1000])),
        (strings(["0", "0.5"]), "BOOL", np.array([False, True])),
        (strings("2.5"), "FLOAT16", np.float16(2.5)),
    ],
)
def test_cast(x, to, expected):
    expected = strings(expected) if to == "STRING" else expected
    check(*single("Cast", [x], to=getattr(TensorProto, to)), expected=[expected], tolerance=0)


@pytest.mark.parametrize(("text", "to"), [("one", "FLOAT"), ("", "INT32"), ("nan", "INT64"), ("1e999999999", "INT64")])
def test_cast_names_the_string_that_it_cannot_read(text, to):
    model, feed = single("Cast", [strings([text])], to=getattr(TensorProto, to))
    with pytest.raises(bbrt.RunError, match=f"'{text}' is not a number"):
        bbrt.compile(model).run(feed)


@pytest.mark.parametrize("attributes", [{}, {"delimiter": ","}, {"delimiter": " ", "maxsplit": 2}, {"maxsplit": 1}])
def test_split(attributes):
    x = TEXTS[1:] if "delimiter" in attributes else TEXTS
    check(*single("StringSplit", [x], outputs=2, open_axes=True, **attributes))


@pytest.mark.parametrize(
    "attributes",
    [
        {"tokenexp": "[a-zA-Z]+"},
        {"tokenexp": r"t|tw|\pL\pL\pL", "mincharnum": 2, "mark": 1},
        {"tokenexp": "."},
        {"separators": [""], "mark": 1},
        {"separators": [" ", "[,.-]"]},
        {"separators": [" +"], "mincharnum": 3},
    ],
)
@pytest.mark.parametrize("x", [TEXTS, TEXTS[0], strings([""])])
def test_tokenizer(attributes, x):
    attributes = {"mark": 0, "mincharnum": 1, "pad_value": "#"} | attributes
    check(*single("Tokenizer", [x], domain="com.microsoft", open_axes=True, **attributes))


@pytest.mark.parametrize(
    ("x", "attributes", "expected"),
    [
        (["\xc9a", "THE", "b"], {"stopwords": ["The"], "case_change_action": "LOWER"}, ["\xe9a", "b"]),
        ([["a", "A"]], {"stopwords": ["a"], "is_case_sensitive": 1}, [["A"]]),
        ([["a", "A"]], {"stopwords": ["a"]}, [[""]]),
        (["i\u0131"], {"case_change_action": "UPPER", "locale": "tr_TR"}, ["\u0130I"]),
        ([], {}, []),
    ],
)
def test_normalizer(x, attributes, expected):
    check(*single("StringNormalizer", [strings(x)], open_axes=True, **attributes), expected=[strings(expected)])


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("shortest", "skips"), [(1, 0), (1, 2), (2, 9)])
def test_n_grams(mode, shortest, skips):
    x = strings(np.random.default_rng(0).choice(["a", "b", "c"], (4, 9)).tolist())
    grams = {"pool_strings": list("ac" + "abcc" + "aba"), "ngram_counts": [0, 2, 6], "ngram_indexes": list(range(5))}
    lengths = {"min_gram_length": shortest, "max_gram_length": 3, "max_skip_count": skips}
    check(*single("TfIdfVectorizer", [x], open_axes=True, mode=mode, weights=[0.5, 2, 3, 4, 5], **grams, **lengths))


def test_a_bad_pattern_is_an_error_in_the_model():
    with pytest.raises(bbrt.ModelError, match=r"RegexFullMatch.*a missing \)"):
        bbrt.compile(single("RegexFullMatch", [TEXTS], pattern="(a")[0])


def test_made_strings_equal_stored_ones_and_pass_through_control_flow():
    model = parse("""(int64 n, string[k] x) => (y, all, same) <string tail = {"b"}, string stored = {"abb"}> {
        y, all = Loop(n, "", x) <body = b (int64 i, bool c, string[k] v) => (bool d, string[k] w, string[k] s) {
            d = Identity(c)
            w = StringConcat(v, tail)
            s = Identity(v)
        }>
        same = Equal(y, stored)
    }""")
    expected = [strings(["abb", "bb"]), strings([["a", ""], ["ab", "b"]]), np.array([True, False])]
    check(model, {"n": 2, "x": ["a", ""]}, expected=expected)
