cdef extern from "simd.h":
    enum:
        TILE_ROWS


cdef enum:
    PANEL = 16  # columns in a panel of packed weights, on every instruction set

cdef struct Product:
    # output = clamp(rows x weights + bias + addend). Each row is `segments` runs of `depth` floats, found through a
    # table of pointers, so a convolution's windows need no copy.
    const float** rows  # [segment * row_count + row]
    Py_ssize_t row_count
    Py_ssize_t segments
    Py_ssize_t depth
    const float* panels  # each holds PANEL floats for every step of the depth, padded with zeros
    Py_ssize_t panel_stride
    Py_ssize_t columns
    const float* bias    # one per column, padded to whole panels; or NULL
    const float* addend  # or NULL; may be the output
    Py_ssize_t addend_stride
    float* output
    Py_ssize_t output_stride
    float low
    float high


cdef void start_product(Product* product) noexcept nogil
cdef void multiply(const Product* product) noexcept nogil
cdef void pack_panels(float* panels, const float* matrix, Py_ssize_t depth, Py_ssize_t columns,
                      Py_ssize_t depth_stride, Py_ssize_t column_stride) noexcept nogil
