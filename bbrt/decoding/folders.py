"""Finding a model and its configuration, in the folders that onnxruntime-genai's builder and optimum write."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from bbrt.errors import ModelError

USUAL_NAMES = ("model", "decoder_model_merged")  # of a folder's model, where it has several
CONTEXT_KEYS = ("context_length", "max_position_embeddings", "n_positions")


class Configuration(NamedTuple):
    model: Any  # what `load` takes
    stop: Any = None
    context_length: int | None = None
    head_size: int | None = None


def _read(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes()) if path.is_file() else {}
    except (OSError, ValueError) as error:
        raise ModelError(f"{str(path)!r} cannot be read: {error}") from None
    if not isinstance(settings, dict):
        raise ModelError(f"{str(path)!r} does not hold a JSON object")
    return settings


def _section(settings: dict[str, Any], name: str) -> dict[str, Any]:
    return settings[name] if isinstance(settings.get(name), dict) else {}


def _count(settings: dict[str, Any], *keys: str) -> int | None:
    return next((settings[key] for key in keys if isinstance(settings.get(key), int) and settings[key] > 0), None)


def _model_in(folder: Path, named: Any) -> Path:
    if isinstance(named, str) and (folder / named).is_file():
        return folder / named
    found = [path for pattern in ("*.onnx", "onnx/*.onnx", "*.bbrt") for path in sorted(folder.glob(pattern))]
    if usual := found if len(found) == 1 else [path for path in found if path.stem in USUAL_NAMES]:
        return usual[0]
    if found:
        raise ModelError(f"{str(folder)!r} has several models, so give the path of one: {[p.name for p in found]}")
    raise ModelError(f"{str(folder)!r} has no .onnx or .bbrt file")


def configuration_of(source: Any) -> Configuration:
    """For a file, the configuration is that of the folder that it is in."""
    if not isinstance(source, str | os.PathLike):
        return Configuration(source)
    path = Path(os.fsdecode(source))
    folder = path if path.is_dir() else path.parent
    if folder.name == "onnx" and not any(folder.glob("*config.json")):  # as on Hugging Face
        folder = folder.parent
    general, genai = _read(folder / "config.json"), _section(_read(folder / "genai_config.json"), "model")
    settings: dict[str, Any] = {}
    for part in (general, _section(general, "text_config"), _read(folder / "generation_config.json"), genai):
        settings |= {key: value for key, value in part.items() if value is not None}
    decoder = _section(genai, "decoder")
    return Configuration(
        _model_in(folder, decoder.get("filename")) if path.is_dir() else path,
        settings.get("eos_token_id"),
        _count(settings, *CONTEXT_KEYS),
        _count(settings | decoder, "head_size", "head_dim"),
    )
