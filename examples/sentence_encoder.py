"""Joins MiniLM, mean pooling and normalisation into one .bbrt file, which then needs only NumPy and a tokenizer."""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import bbrt

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = ["A cat sleeps on the windowsill.", "The kitten is napping in the sun.", "Interest rates rose again."]


def build(path: Path) -> None:
    minilm = bbrt.from_onnx(hf_hub_download(REPOSITORY, "onnx/model.onnx"))

    def encode(ids, mask):
        tokens = minilm(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
        weights = mask.astype(bbrt.f32)[..., None]
        mean = (tokens * weights).sum(axis=1) / weights.sum(axis=1)
        return {"embedding": mean / np.linalg.norm(mean, axis=1, keepdims=True)}

    tokens = bbrt.i64["sentences", "tokens"]
    bbrt.compile(bbrt.trace(encode, tokens, tokens)).save(path)


def embed(path: Path, sentences: list[str]) -> np.ndarray:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(sentences)
    return bbrt.load(path)(ids=[each.ids for each in encodings], mask=[each.attention_mask for each in encodings])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, default=Path("sentence_encoder.bbrt"))
    path = parser.parse_args().path
    build(path)
    vectors = embed(path, SENTENCES)
    print(f"Wrote {path}. Similarity to the first sentence:")
    for similarity, sentence in zip(vectors @ vectors[0], SENTENCES):
        print(f"{similarity:5.2f}  {sentence}")
