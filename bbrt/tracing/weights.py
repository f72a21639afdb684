"""The weights of an imported model, which its user may replace."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from bbrt.errors import InputError
from bbrt.tracing.errors import TraceError
from bbrt.tracing.jitting import forget
from bbrt.tracing.recording import is_tracing
from bbrt.tracing.values import Traced


class Weights(dict[str, Any]):
    """Arrays by name. A jitted function that has compiled one in is traced again after it is replaced.

    Inside a trace, a replacement lasts until the trace ends, as a traced value does.
    """

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        super().__init__(arrays)
        self.unused: set[str] = set()  # given traced values, with no call of the model since

    def __reduce__(self) -> tuple[Any, ...]:
        return Weights, (dict(self),)

    def __setitem__(self, name: str, weight: Any) -> None:
        self.update({name: weight})

    def __ior__(self, weights: Any) -> Self:  # type: ignore[override, misc]
        self.update(weights)
        return self

    def update(self, *positional: Any, **named: Any) -> None:
        weights = {name: self._checked(name, weight) for name, weight in dict(*positional, **named).items()}
        if trace := is_tracing():
            trace.cleanup.callback(super().update, {name: self[name] for name in weights})
            trace.cleanup.push(self._require_use)
            self.unused.difference_update(weights)
            self.unused.update(name for name, weight in weights.items() if isinstance(weight, Traced))
        else:
            for name in weights:
                forget(self[name])
        super().update(weights)

    def _checked(self, name: str, weight: Any) -> Any:
        if name not in self:
            raise InputError(f"the model has no weight {name!r}; its weights are {list(self)!r:.300}")
        if isinstance(weight, Traced):
            return weight
        array, old = np.asarray(weight), self[name]
        if array.dtype.kind != "f" or (isinstance(old, np.ndarray) and array.shape != old.shape):
            found = f"{array.dtype}{list(array.shape)}"
            raise InputError(f"the weight {name!r} needs floats of shape {list(old.shape)}; found {found}")
        return array

    def _require_use(self, error_type: type[BaseException] | None, *_: object) -> None:
        unused, self.unused = self.unused, set()
        if unused and error_type is None:
            raise TraceError(
                f"the weight {min(unused)!r} is given a traced value that no call uses, and that ends with the trace: "
                "return it, and assign it outside"
            )
