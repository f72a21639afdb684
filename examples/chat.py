"""Chats with SmolLM2 in the terminal. The first run downloads it and builds it in 4 bits. Needs the `models` extra."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import cached_assets_path, snapshot_download
from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer

import bbrt

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def built_model() -> Path:
    folder = cached_assets_path("bbrt", REPOSITORY) / "int4"
    if not folder.exists():
        print(f"Building {folder}", file=sys.stderr)
        weights = snapshot_download(REPOSITORY, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
            paths = ["-i", weights, "-o", f"{scratch}/model", "-c", f"{scratch}/cache"]
            subprocess.run([*builder, *paths], check=True, stdout=sys.stderr)
            Path(scratch, "model").rename(folder)
    return folder


def typed_questions() -> Iterator[str]:
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("> ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", help="to ask in turn (default: read them from the terminal)")
    parser.add_argument("--model", type=Path, help="a folder with another model and its tokenizer")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--max-tokens", type=int, default=256, help="of each answer")
    options = parser.parse_args()
    folder = options.model or built_model()
    decoder, tokenizer = bbrt.Decoder(folder), AutoTokenizer.from_pretrained(folder)
    messages = []
    for question in options.questions or typed_questions():
        messages.append({"role": "user", "content": question})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        text, answer = DecodeStream(), ""
        with suppress(KeyboardInterrupt):  # Ctrl-C ends the answer, and not the chat
            for token in decoder.generate(ids, options.max_tokens, options.temperature, top_p=0.9):
                piece = text.step(tokenizer.backend_tokenizer, token) or ""  # a token may be part of a character
                print(piece, end="", flush=True)
                answer += piece
        print()
        messages.append({"role": "assistant", "content": answer})


if __name__ == "__main__":
    main()
