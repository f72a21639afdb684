"""Stored pickles name this module and its function, so neither may move."""

from collections.abc import Mapping
from typing import Any

import bbrt
from bbrt.runtime.file import File


def _unpickle(data: Any, threads: int | None, max_memory: int | None, bind: Mapping[str, Any]) -> Any:
    return bbrt.load(File(data, "the pickled model"), threads=threads, max_memory=max_memory, bind=bind)
