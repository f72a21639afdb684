"""Every error that bbrt raises."""


class Error(Exception):
    """The base of bbrt's errors."""


class ModelError(Error):
    """A model or file is damaged, invalid or unsupported."""


class UnreadableModel(ModelError):
    """What was given as a model is damaged, or in another format."""


class InputError(Error, ValueError):
    """What was passed to a model does not fit it."""


class RunError(Error):
    """A run could not finish. The model stays usable."""


class Timeout(Error, TimeoutError):
    """A run passed its time limit. The model stays usable."""
