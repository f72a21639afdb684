"""Trains a small network with `bbrt.grad` to tell three spirals apart, to over 97% on points that it has not seen."""

import itertools

import numpy as np

import bbrt

CLASSES = 3
WIDTHS = (2, 32, 32, CLASSES)
BATCH = 50


def spirals(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(seed)
    labels, radius = random.integers(CLASSES, size=count), random.uniform(0.1, 1, count)
    angle = 2 * np.pi * labels / CLASSES + 5 * radius + random.normal(0, 0.2, count)
    return np.float32(2 * radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)), labels


def initial_layers(key):
    layers = []
    for inputs, outputs in itertools.pairwise(WIDTHS):
        w, key = bbrt.random.normal(key, (inputs, outputs))
        layers.append((w * (2 / inputs) ** 0.5, np.zeros(outputs, np.float32)))
    return layers


def scores(layers, x):
    for w, b in layers[:-1]:
        x = np.maximum(x @ w + b, 0)
    return x @ layers[-1][0] + layers[-1][1]


def loss(layers, x, labels):
    return bbrt.op.SoftmaxCrossEntropyLoss(scores(layers, x), labels)


@bbrt.jit
def epoch(layers, x, labels, rate):
    """One step for each batch, all in one call."""

    def step(layers, batch):
        value, gradients = bbrt.value_and_grad(loss)(layers, *batch)
        return [(w - rate * dw, b - rate * db) for (w, b), (dw, db) in zip(layers, gradients)], value

    layers, losses = bbrt.scan(step, layers, (x.reshape(-1, BATCH, 2), labels.reshape(-1, BATCH)))
    return layers, losses.mean()


def main() -> float:
    training, layers = spirals(1000, seed=0), initial_layers(bbrt.random.key(0))
    for number in range(100):
        layers, mean_loss = epoch(layers, *training, 0.2 * 0.98**number)
        if number % 20 == 0:
            print(f"epoch {number:2}: loss {mean_loss:.4f}")
    x, labels = spirals(1000, seed=1)
    accuracy = float(np.mean(scores(layers, x).argmax(axis=1) == labels))
    print(f"accuracy on new points: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
