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


class GuardFailed(RunError):
    """A run has sizes that its program was not compiled for. A model catches this, and compiles for them."""

    is_late = False  # whether instructions had run by then


class InternalError(Error):
    """A bug in bbrt, and no fault of the model's."""

    def __str__(self) -> str:
        return f"{super().__str__()}. This is a bug in bbrt; please report it"


class Timeout(Error, TimeoutError):
    """A run passed its time limit. The model stays usable."""
