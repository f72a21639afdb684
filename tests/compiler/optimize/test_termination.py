from support import check, normal, parse


def test_work_between_two_shapes_settles_on_one():
    model = parse("""(float[2,3] a, float[6] b) => (y) {
        c = Neg(a)
        d = Abs(b)
        shape = Constant<value_ints=[6]>()
        e = Reshape(c, shape)
        y = Mul(e, d)
    }""")
    check(model, {"a": normal(2, 3), "b": normal(6)})
