"""What each of a decoder's inputs and outputs is for, by the names that exporters give them."""

import numpy as np

from bbrt.errors import ModelError
from bbrt.loading.model import Model
from bbrt.program import Port

IDS, MASK, POSITIONS = "input_ids", "attention_mask", "position_ids"
BRANCH, LOGITS_KEPT = "use_cache_branch", "num_logits_to_keep"
LOGITS = "logits"


class Ports:
    def __init__(self, model: Model, head_size: int | None) -> None:
        self.model, self.rules = model, model.program.cache_rules
        self.inputs = {port.name: port for port in model.inputs}
        outputs = {port.name: port for port in model.outputs}
        if IDS not in self.inputs or LOGITS not in outputs:
            raise ModelError(f"a decoder takes {IDS!r} and gives {LOGITS!r}, but this is {model!r:.400}")
        self.carry: dict[str, str] = {}
        for name in self.inputs:
            present = name.replace("past_key_values", "present").replace("past", "present")
            if present in outputs:
                self.carry[present] = name
            elif name not in (IDS, MASK, POSITIONS, BRANCH, LOGITS_KEPT):
                raise ModelError(f"the model is not a decoder of text alone: it also needs {self.inputs[name]!r}")
        if not self.carry:
            raise ModelError("the model is not a decoder with a cache: export it as text-generation-with-past")
        vocabulary = outputs[LOGITS].shape[-1]
        self.vocabulary_size = vocabulary if isinstance(vocabulary, int) else None
        self.empty = {name: self._empty(self.inputs[name], outputs[out], head_size) for out, name in self.carry.items()}

    def _empty(self, past: Port, present: Port, head_size: int | None) -> np.ndarray:
        """A cache for one row, before its first token."""
        sizes = [own if isinstance(own, int) else later for own, later in zip(past.shape, present.shape)][1:]
        if head_size and len(sizes) == 3 and isinstance(sizes[1], str) and isinstance(sizes[2], str):
            sizes[2] = head_size
        if sum(isinstance(size, str) for size in sizes) > 1:
            raise ModelError(f"the shape of the cache {past!r} cannot be worked out; fix its sizes with shapes=")
        length = dict(self.rules.windows).get(past.name, 0)
        return np.zeros([1, *(size if isinstance(size, int) else length for size in sizes)], past.dtype)

    @property
    def can_pad(self) -> bool:
        """Whether rows of different lengths can run together, and give what each would alone."""
        knows_positions = self.rules.pads_at_end or POSITIONS in self.inputs
        is_open = all(isinstance(port.shape[0], str) for port in self.inputs.values() if port.name in self.empty)
        return MASK in self.inputs and knows_positions and is_open and not self.rules.switch

    def feed(self, ids: list[list[int]], lengths: list[int]) -> dict[str, np.ndarray]:
        """The inputs for new tokens, after the `lengths` that rows have in the cache. Short rows are padded first."""
        past, count, starts = max(lengths), len(ids[0]), np.array(lengths)[:, None]
        feed = {IDS: np.array(ids)}
        if MASK in self.inputs:
            feed[MASK] = np.arange(past + count) >= past - starts
        if POSITIONS in self.inputs:
            feed[POSITIONS] = starts + np.arange(count)
            if len(shape := self.inputs[POSITIONS].shape) == 3:  # time, height and width, which are equal for text
                feed[POSITIONS] = np.stack([feed[POSITIONS]] * (shape[0] if isinstance(shape[0], int) else 3))
        for name, value in ((BRANCH, past > 0), (LOGITS_KEPT, 1)):
            if name in self.inputs:
                feed[name] = np.full([1] * len(self.inputs[name].shape), value)
        return {name: value.astype(self.inputs[name].dtype, copy=False) for name, value in feed.items()}
