"""Speed and error of each precision, beside the peers on the float file and on the file of ONNX Runtime's quantiser.

python -m benchmarks.quantizing minilm

The inputs are real: the sentences of Python's own manual, and crops of scikit-learn's two photographs. Errors are
measured on inputs that no quantiser saw. The quantised files are kept in the cache, unless `--again` is given.
"""

import argparse
import re
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import bbrt
from bbrt.quantizing.samples import relative_error
from benchmarks import exports, sources
from benchmarks.feeds import Feed
from benchmarks.runtimes import Runner, Settings, open_runtime
from benchmarks.timing import median_seconds

SAMPLES = 32


def sentences(count: int) -> list[Feed]:
    from pydoc_data.topics import topics

    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.no_padding()
    found = sorted(set(re.findall(r"[A-Z][a-z ,]{80,300}\.", " ".join(" ".join(topics.values()).split()))))
    rows = [np.array([tokenizer.encode(str(text)).ids]) for text in np.random.default_rng(0).permutation(found)[:count]]
    return [{"input_ids": row, "attention_mask": np.ones_like(row), "token_type_ids": row * 0} for row in rows]


def crops(count: int) -> list[Feed]:
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photographs, generator, feeds = load_sample_images().images, np.random.default_rng(0), []
    for _ in range(count):
        photograph, side = photographs[generator.integers(2)], generator.integers(224, 420)
        top, left = (generator.integers(size - side) for size in photograph.shape[:2])
        crop = Image.fromarray(photograph[top : top + side, left : left + side]).resize((224, 224))
        pixels = (np.asarray(crop) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        feeds.append({"pixel_values": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)})
    return feeds


def nearest_neighbours(outputs: list[np.ndarray]) -> np.ndarray:
    embeddings = np.array([each[0].mean(0) for each in outputs])
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    return np.argsort(embeddings @ embeddings.T)[:, -2]


def top_classes(outputs: list[np.ndarray]) -> np.ndarray:
    return np.array([each.argmax() for each in outputs])


class Task(NamedTuple):
    source: sources.Source
    feeds: Callable[[int], list[Feed]]
    answers: Callable[[list[np.ndarray]], np.ndarray]
    is_static: bool  # as ONNX Runtime advises for convolutions


TASKS = {
    "minilm": Task(sources.minilm, sentences, nearest_neighbours, is_static=False),
    "resnet50": Task(exports.resnet50, crops, top_classes, is_static=True),
}


def quantized_by_peer(name: str, samples: list[Feed]) -> Path:
    def write(path: Path) -> None:
        from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static

        # With full-range weights ONNX Runtime's sums saturate on CPUs without VNNI.
        task, feeds, options = TASKS[name], iter(samples), {"per_channel": True, "reduce_range": True}
        if task.is_static:
            reader = SimpleNamespace(get_next=lambda: next(feeds, None))
            quantize_static(task.source(), path, reader, activation_type=QuantType.QUInt8, **options)
        else:
            quantize_dynamic(task.source(), path, **options)

    return sources.cached(write, f"{name}_by_onnxruntime")()


def open_all(options: argparse.Namespace, samples: list[Feed], timed: list[Feed]) -> dict[str, Runner]:
    source, threads = TASKS[options.task].source(), options.threads
    models = {f"bbrt {each}": bbrt.load(source, precision=each, threads=threads) for each in ("f32", "bf16", "int8")}
    for bits in options.bits:
        path = sources.cache_directory() / f"{options.task}_{bits}_bits_within_{options.tolerance}.bbrt"
        if options.again or not path.exists():
            start = time.perf_counter()
            model = bbrt.quantize(source, samples, tolerance=options.tolerance, bits=bits, threads=threads)
            print(f"quantised in {time.perf_counter() - start:.0f} s\n{model.report}")
            model.save(path)
        print(f"{path.name} has {path.stat().st_size / source.stat().st_size:.2f} of the float file's size")
        models[f"bbrt.quantize, {bits} bits"] = bbrt.load(path, threads=threads)
    runners = {name: Runner(model.run, dict.values) for name, model in models.items()}
    for kind, file in (("float", source), ("int8", quantized_by_peer(options.task, samples))):
        for peer in ("onnxruntime", "openvino"):
            runners[f"{peer}, {kind} file"] = open_runtime(peer, str(file), Settings(threads), timed)
    return runners


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--tolerance", type=float, default=0.1)
    parser.add_argument("--bits", type=int, nargs="+", default=[8])
    parser.add_argument("--unseen", type=int, default=64, help="how many inputs to measure errors on")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--again", action="store_true")
    options = parser.parse_args()
    task = TASKS[options.task]
    feeds = task.feeds(SAMPLES + options.unseen)
    samples, unseen = feeds[:SAMPLES], feeds[SAMPLES:]
    timed = unseen[: 1 if task.is_static else 4]
    runners = open_all(options, samples, timed)
    outputs = {
        name: [np.array(next(iter(each.outputs(each.run(feed))))) for feed in unseen] for name, each in runners.items()
    }
    seconds = median_seconds(
        {name: each.run for name, each in runners.items()}, timed, options.seconds, options.threads
    )
    expected = outputs["onnxruntime, float file"]
    print("| | ms | Worst error | Same answer |\n|---|--:|--:|--:|")
    for name, got in outputs.items():
        error, same = max(map(relative_error, got, expected)), sum(task.answers(got) == task.answers(expected))
        print(f"| {name} | {seconds[name] * 1e3:.1f} | {error:.3f} | {same} of {len(got)} |")


if __name__ == "__main__":
    main()
