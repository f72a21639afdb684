"""Embeds sentences with MiniLM, by way of a .bbrt file, and prints how similar they are."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import bbrt

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
LONGEST = 256  # tokens; the model was trained on no more
SENTENCES = [
    "A cat sleeps on the windowsill.",
    "The kitten is napping in the sun.",
    "Interest rates rose again this quarter.",
    "The central bank made borrowing dearer.",
]


def embed(model: bbrt.Model, sentences: list[str]) -> np.ndarray:
    """One unit vector per sentence: the mean over its tokens."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(LONGEST)
    encodings = tokenizer.encode_batch(sentences)
    mask = np.array([encoding.attention_mask for encoding in encodings])
    ids = np.array([encoding.ids for encoding in encodings])
    tokens = model(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
    sums = (tokens * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    sentences = parser.parse_args().sentences
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "minilm.bbrt")
        bbrt.compile(hf_hub_download(REPOSITORY, "onnx/model.onnx")).save(path)
        started = time.perf_counter()
        model = bbrt.load(path)
        print(
            f"Loaded {path.name} ({path.stat().st_size / 1e6:.0f} MB) in {(time.perf_counter() - started) * 1e3:.1f} ms"
        )
        vectors = embed(model, sentences)
    for sentence, similarities in zip(sentences, vectors @ vectors.T):
        print(*(f"{similarity:5.2f}" for similarity in similarities), "", sentence)


if __name__ == "__main__":
    main()
