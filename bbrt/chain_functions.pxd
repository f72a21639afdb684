cpdef enum Function:
    CAST
    WHERE
    # Comparisons, which give bool
    EQUAL
    NOT_EQUAL
    LESS
    LESS_EQUAL
    # Integers only. The first three also serve bool.
    BITWISE_AND
    BITWISE_OR
    BITWISE_XOR
    SHIFT_LEFT
    SHIFT_RIGHT
    # Integers and floats
    ADD
    SUBTRACT
    MULTIPLY
    DIVIDE
    MULTIPLY_ADD
    MAXIMUM
    MINIMUM
    CLIP
    NEGATIVE
    ABSOLUTE
    POWER
    TRUNCATED_REMAINDER
    FLOORED_REMAINDER
    # Floats only
    SQRT
    FLOOR
    CEIL
    ROUND
    EXP
    LOG
    TANH
    ERF
    SIGMOID
    SWISH
    HARD_SWISH
    GELU
    GELU_BY_TANH
    LEAKY_RELU
    SATURATE  # for float32 alone: CLIP, except that NaN becomes the lower bound
    # The rarer ones
    EXPM1
    LOG1P
    SIN
    COS
    TAN
    ASIN
    ACOS
    ATAN
    SINH
    COSH
    ASINH
    ACOSH
    ATANH
    FUNCTION_COUNT
