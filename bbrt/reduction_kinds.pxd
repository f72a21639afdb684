cpdef enum Reduction:
    SUM
    MEAN
    PRODUCT
    MAXIMUM
    MINIMUM
    SUM_OF_MAGNITUDES
    SUM_OF_SQUARES
    # Floats only. These two are of each element less a centre.
    VARIANCE
    SUM_OF_EXPONENTIALS

cpdef enum Pooling:
    LARGEST
    TOTAL
    AVERAGE
    AVERAGE_WITH_PADDING
