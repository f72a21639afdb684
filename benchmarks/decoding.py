"""Time a language model's first token and its later ones, in bbrt.Decoder and in onnxruntime-genai."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import bbrt
from benchmarks.command import restart_without_blas_overrides
from benchmarks.timing import settle

Generate = Callable[[list[int], int], Iterator[int]]  # so many tokens after a prompt, from an empty cache


def open_bbrt(folder: Path, threads: int) -> Generate:
    decoder = bbrt.Decoder(folder, threads)

    def generate(prompt: list[int], count: int) -> Iterator[int]:
        decoder.reset()
        return decoder.generate(prompt, count, stop=[])

    return generate


def open_genai(folder: Path, threads: int) -> Generate:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)

    def generate(prompt: list[int], count: int) -> Iterator[int]:
        parameters, length = genai.GeneratorParams(model), len(prompt) + count
        parameters.set_search_options(do_sample=False, min_length=length, max_length=length)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(prompt)
        for _ in range(count):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return generate


def measure(generate: Generate, prompt: list[int], steps: int) -> tuple[float, float]:
    """The seconds to the first token, and the mean for each later one."""
    settle()
    start = time.perf_counter()
    first, *_, last = [time.perf_counter() for _ in generate(prompt, steps + 1)]
    return first - start, (last - first) / steps


def main() -> None:
    restart_without_blas_overrides()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoding", description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="from genai's builder (default: SmolLM2-135M in 4 bits)")
    parser.add_argument("--prompts", type=int, nargs="+", default=[32, 512, 2000], help="their lengths in tokens")
    parser.add_argument("--steps", type=int, default=32, help="to time after each prompt (default: 32)")
    parser.add_argument("--repeats", type=int, default=3, help="of which the median is taken (default: 3)")
    parser.add_argument("--threads", type=int, default=1, help="for both runtimes (default: 1)")
    options = parser.parse_args()
    if min(*options.prompts, options.steps, options.repeats, options.threads) < 1:
        parser.error("every count must be positive")
    if options.folder is None:
        from examples.chat import built_model

        options.folder = built_model()
    runtimes = [each(options.folder, options.threads) for each in (open_bbrt, open_genai)]
    for generate in runtimes:
        list(generate([3, 4], 2))
    print("prompt  first token, ms: bbrt   genai  ratio  tokens a second: bbrt   genai  ratio")
    ratios = []
    for length in options.prompts:
        prompt = np.random.default_rng(length).integers(3, 100, length).tolist()
        runs = [[measure(each, prompt, options.steps) for each in runtimes] for _ in range(options.repeats)]
        (first, step), (peer_first, peer_step) = np.median(runs, axis=0)
        ratios.append((peer_first / first, peer_step / step))
        print(f"{length:6} {1000 * first:22.0f} {1000 * peer_first:7.0f} {peer_first / first:5.2f}x", end=" ")
        print(f"{1 / step:22.1f} {1 / peer_step:7.1f} {peer_step / step:5.2f}x")
    print("{:>6} {:36.2f}x {:36.2f}x".format("mean", *map(statistics.geometric_mean, zip(*ratios))))


if __name__ == "__main__":
    main()
