cimport numpy as cnp
from cpython.object cimport PyTypeObject
from cpython.ref cimport Py_INCREF


cdef extern from "numpy/arrayobject.h":
    PyTypeObject PyArray_Type
    object PyArray_NewFromDescr(PyTypeObject* subtype, cnp.dtype dtype, int rank, Py_ssize_t* shape,
                                Py_ssize_t* strides, void* data, int flags, void* base)


cdef inline object make_array(cnp.dtype dtype, int rank, Py_ssize_t* shape, Py_ssize_t* strides, void* data, int flags):
    """An array over `data`, or over fresh memory if that is NULL."""
    Py_INCREF(dtype)  # NumPy takes this reference
    return PyArray_NewFromDescr(&PyArray_Type, dtype, rank, shape, strides, data, flags, NULL)
