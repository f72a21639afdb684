"""ONNX Runtime's exception classes. Each is also a `bbrt.Error`."""

from bbrt.errors import Error


class Fail(Error):
    """A run could not finish."""


class InvalidArgument(Error):
    """An input, or the name of an output, does not fit the model."""


class NoSuchFile(Error):
    """The model's path leads nowhere."""


class InvalidProtobuf(Error):
    """The file is not a model."""


class InvalidGraph(Error):
    """The model is invalid or unsupported."""


class NotImplemented(Error):
    """The request needs a part of ONNX Runtime that bbrt does not have."""


# Never raised here, but `except` clauses name them.
class DeviceReset(Error): ...


class EngineError(Error): ...


class EPFail(Error): ...


class ModelLoadCanceled(Error): ...


class ModelLoaded(Error): ...


class ModelRequiresCompilation(Error): ...


class NoModel(Error): ...


class NotFound(Error): ...


class RuntimeException(Error): ...
