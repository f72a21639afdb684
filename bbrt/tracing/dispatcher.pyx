"""The call of a jitted function: from its arguments to the model for their signature, and on to a bundle of results."""
cimport numpy as cnp
from cpython.dict cimport PyDict_GetItemWithError
from cpython.object cimport PyObject

cnp.import_array()

cdef object NumPyScalar
from numpy import generic as NumPyScalar


cdef int walk(object bundle, list inputs, list signature) except -1:
    """Appends the leaves that are a model's inputs to one list, and all that the model depends on to the other."""
    cdef cnp.ndarray array
    cdef int axis
    if cnp.PyArray_Check(bundle):
        array = <cnp.ndarray>bundle
        inputs.append(array)
        signature.append(array.descr)
        signature.append(array.ndim)
        for axis in range(array.ndim):
            signature.append(array.shape[axis])
        return 0
    signature.append(type(bundle))
    if isinstance(bundle, (tuple, list)):
        signature.append(len(bundle))
        for child in bundle:
            walk(child, inputs, signature)
    elif isinstance(bundle, dict):
        signature.append(len(bundle))
        for key, child in bundle.items():
            signature.append(key)
            walk(child, inputs, signature)
    elif type(bundle) is float or isinstance(bundle, NumPyScalar):
        inputs.append(bundle)
    else:
        signature.append(bundle)
    return 0


cdef object fill(object template, tuple results):
    """`template` is a bundle with the position of a result at each leaf."""
    if type(template) is int:
        return results[template]
    if template is None:
        return None
    if type(template) is dict:
        return {key: fill(child, results) for key, child in (<dict>template).items()}
    cdef list items = [fill(child, results) for child in template]
    if type(template) is list:
        return items
    return tuple(items) if type(template) is tuple else template._make(items)


cdef class Dispatcher:
    """A subclass has `function`, and `prepare`, which makes the (model, template, result count) of a signature."""

    cdef readonly dict compiled
    cdef object is_tracing

    def __init__(self, is_tracing):
        self.compiled, self.is_tracing = {}, is_tracing

    def __call__(self, /, *arguments, **keywords):
        cdef list inputs = [], parts = []
        cdef PyObject* found
        if self.is_tracing() is not None:
            return self.function(*arguments, **keywords)
        walk(arguments, inputs, parts)
        if keywords:
            walk(keywords, inputs, parts)
        signature = tuple(parts)
        try:
            found = PyDict_GetItemWithError(self.compiled, signature)
        except TypeError:  # `prepare` says which argument cannot be hashed
            found = NULL
        model, template, count = <tuple>found if found != NULL else self.prepare(signature, arguments, keywords)
        results = model(*inputs)
        return fill(template, (results,) if count == 1 else results)
