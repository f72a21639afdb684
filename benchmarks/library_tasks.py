"""A typical job for each library that embeds ONNX Runtime, through its public interface and with its own defaults.

Each function loads the library and returns the job. A job returns its answers: text and integers, which must be equal
on both runtimes, and floats, which must be close.
"""

import argparse
import json
import sysconfig
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.sources import cache_directory

Job = Callable[[], dict[str, Any]]

SENTENCES = [
    "Alexa, what is the weather like today?",
    "The ferry leaves the harbour at seven.",
    "Please put the blue folder on the top shelf.",
    "Invoice 4821 is due on the third of March.",
]
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SAMPLE_RATE = 16000


def _speaker() -> Callable[[str], Any]:
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json")))
    # Without noise, since the two runtimes draw different random numbers.
    return partial(voice.synthesize, syn_config=SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0))


def _speech() -> np.ndarray:
    """The sentences with pauses between them. Kept in a file, so that both runtimes hear the same samples."""
    path = cache_directory() / "speech.npy"
    if not path.exists():
        pieces = []
        for chunk in _speaker()(" ".join(SENTENCES)):
            samples = chunk.audio_float_array
            times = np.arange(0, len(samples), chunk.sample_rate / SAMPLE_RATE)
            pieces += [np.zeros(SAMPLE_RATE), np.interp(times, np.arange(len(samples)), samples)]
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, np.concatenate(pieces).astype(np.float32))
    return np.load(path)


def magika() -> Job:
    from magika import Magika

    library = Magika()
    files = [Path(argparse.__file__).read_bytes(), json.dumps(sysconfig.get_paths()).encode()]
    files += ["\n".join(SENTENCES * 20).encode(), "".join(f"<p>{line}</p>\n" for line in SENTENCES * 20).encode()]

    def job() -> dict[str, Any]:
        results = [library.identify_bytes(contents) for contents in files]
        return {"labels": [str(result.output.label) for result in results], "scores": [r.score for r in results]}

    return job


def rapidocr() -> Job:
    from PIL import Image, ImageDraw
    from rapidocr import RapidOCR

    library, page = RapidOCR(params={"Global.log_level": "error"}), Image.new("RGB", (800, 480), "white")
    ImageDraw.Draw(page).multiline_text((40, 60), "\n".join(SENTENCES), fill="black", font_size=32, spacing=50)

    def job() -> dict[str, Any]:
        result = library(np.asarray(page))
        return {"lines": result.txts, "boxes": result.boxes, "scores": result.scores}

    return job


def silero_vad() -> Job:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, audio = load_silero_vad(onnx=True), torch.from_numpy(_speech())
    return lambda: {"spans": [[span["start"], span["end"]] for span in get_speech_timestamps(audio, model)]}


def openwakeword() -> Job:
    from openwakeword import Model

    model, audio = Model(vad_threshold=0.1), (_speech()[: 5 * SAMPLE_RATE] * 32767).astype(np.int16)
    return lambda: {"scores": [list(frame.values()) for frame in model.predict_clip(audio)]}


def faster_whisper() -> Job:
    from faster_whisper.vad import VadOptions, get_speech_timestamps

    audio, options = _speech(), VadOptions(min_silence_duration_ms=300)
    return lambda: {"spans": [[span["start"], span["end"]] for span in get_speech_timestamps(audio, options)]}


def piper() -> Job:
    speak = _speaker()
    return lambda: {"samples": np.concatenate([chunk.audio_float_array for chunk in speak(" ".join(SENTENCES[:2]))])}


def fastembed(parallel: int | None = None) -> Job:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, normalization=True, sources=ModelSource(hf=name), dim=384)
    model = TextEmbedding(name, cache_dir=str(cache_directory() / "fastembed"))
    return lambda: {"vectors": list(model.embed(SENTENCES * 16, batch_size=16, parallel=parallel))}


TASKS: dict[str, Callable[[], Job]] = {
    "magika": magika,
    "rapidocr": rapidocr,
    "silero-vad": silero_vad,
    "openwakeword": openwakeword,
    "faster-whisper": faster_whisper,
    "piper-tts": piper,
    "fastembed": fastembed,
    "fastembed-parallel": partial(fastembed, parallel=2),  # each job starts its own two workers
}
