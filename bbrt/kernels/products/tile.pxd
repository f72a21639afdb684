from bbrt.kernels.products.activation cimport Activation
from bbrt.kernels.base.prefetch cimport Prefetcher


cdef extern from "simd.h":
    enum:
        LANES
        TILE_ROWS


cpdef enum:
    PANEL = 16  # columns in a panel of packed weights, on every instruction set: a cache line, and the widest vector

cdef enum:
    PANEL_VECTORS = PANEL // LANES

cdef struct Chunk:  # some segments, or part of one, against a few vectors' worth of columns
    const float* weights
    Py_ssize_t first_segment
    Py_ssize_t segments
    Py_ssize_t first_step
    Py_ssize_t steps
    Py_ssize_t row
    Py_ssize_t column
    Py_ssize_t vectors
    Py_ssize_t last_lanes  # columns in the last vector
    bint is_first
    bint is_last
    const char* ahead  # this tile's share of the next chunk, which it prefetches
    const char* last_ahead
    Py_ssize_t ahead_step
    Py_ssize_t ahead_share
    Py_ssize_t prefetched_lines  # for each tile to fetch

# Runs `count` tiles of `rows` rows each, from `chunk.row` on.
ctypedef void (*RunTiles)(const Product* product, Chunk* chunk, Py_ssize_t count, Py_ssize_t rows) noexcept nogil

cdef struct Product:
    # output = activation(rows x weights + bias + addend). Each row is `segments` runs of `depth` floats, found through
    # a table of pointers, so a convolution's windows need no copy.
    const float** rows  # [segment * row_count + row]
    Py_ssize_t row_count
    Py_ssize_t segments
    Py_ssize_t depth
    const float* panels  # each holds PANEL floats for every step of the depth, padded with zeros
    Py_ssize_t panel_stride
    bint ends_panels     # no panel follows its last, so what lies there must not be prefetched
    Py_ssize_t columns
    const float* bias    # one per column, padded to whole panels; or NULL
    const float* addend  # or NULL; may be the output
    Py_ssize_t addend_stride
    float* output
    Py_ssize_t output_stride
    const Activation* activation  # or NULL
    Prefetcher* prefetcher        # or NULL
    # Other tiles read each float of the rows and panels as a word of two bfloat16s or four bytes.
    RunTiles run_tiles
    # For bytes, which take no addend: output = activation((rows x weights + starts) * scales + bias). Both are padded
    # as the bias is. Without scales, the output holds the int32 sums.
    const int* starts
    const float* scales


cdef void start_product(Product* product) noexcept nogil
cdef void multiply(const Product* product) noexcept nogil
cdef void pack_panels(float* panels, const float* matrix, Py_ssize_t depth, Py_ssize_t columns,
                      Py_ssize_t depth_stride, Py_ssize_t column_stride) noexcept nogil
