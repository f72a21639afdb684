cpdef enum:  # ONNX's element types, by its numbers and NumPy's names. Those of less than a byte take a whole byte.
    OBJECT = 0  # a sequence, map or optional. Like STRING, it is an int64 handle that only host calls can open.
    FLOAT32, UINT8, INT8, UINT16, INT16, INT32, INT64, STRING, BOOL, FLOAT16, FLOAT64, UINT32, UINT64
    COMPLEX64, COMPLEX128, BFLOAT16, FLOAT8_E4M3FN, FLOAT8_E4M3FNUZ, FLOAT8_E5M2, FLOAT8_E5M2FNUZ, UINT4, INT4
    FLOAT4_E2M1FN, FLOAT8_E8M0FNU, UINT2, INT2, FLOAT6_E2M3FN, FLOAT6_E3M2FN

cdef enum:
    TYPE_COUNT = FLOAT6_E3M2FN + 1
    MAX_RANK = 16  # loop plans hold arrays of this length
