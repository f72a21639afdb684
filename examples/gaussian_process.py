"""Gaussian-process regression, with its hyperparameters fitted by the gradient of the marginal likelihood."""

import numpy as np

import bbrt

NOISE = 0.1


def covariance(logs, a, b):
    return np.exp(2 * logs["amplitude"] - 0.5 * ((a[:, None] - b) / np.exp(logs["length"])) ** 2)


def factor(logs, x):
    return np.linalg.cholesky(covariance(logs, x, x) + np.exp(2 * logs["noise"]) * np.eye(len(x)))


def surprise(logs, x, y):
    """The negative log marginal likelihood of each point, less a constant."""
    lower = factor(logs, x)
    return np.mean(0.5 * bbrt.solve_triangular(lower, y) ** 2 + np.log(np.diagonal(lower)))


@bbrt.jit
def fit(x, y):
    def step(logs, _):
        value, gradients = bbrt.value_and_grad(surprise)(logs, x, y)
        return {name: logs[name] - 0.2 * gradients[name] for name in logs}, value

    return bbrt.scan(step, {"amplitude": 0.0, "length": 0.0, "noise": 0.0}, length=200)


@bbrt.jit
def predict(logs, x, y, new):
    """The mean and the standard deviation of the function at each new point."""
    lower = factor(logs, x)
    weights = bbrt.solve_triangular(lower, covariance(logs, x, new))
    return bbrt.solve_triangular(lower, y) @ weights, np.sqrt(np.exp(2 * logs["amplitude"]) - (weights**2).sum(axis=0))


def main() -> tuple[float, float]:
    random = np.random.default_rng(0)
    x, new = random.uniform(-3, 3, 80), np.linspace(-2.5, 2.5, 200)
    y = np.sin(2 * x) + random.normal(0, NOISE, len(x))
    logs, surprises = fit(x, y)
    mean, deviation = predict(logs, x, y, new)
    error = float(np.sqrt(np.mean((mean - np.sin(2 * new)) ** 2)))
    print(f"surprise per point: {surprises[0]:.3f} at first, {surprises[-1]:.3f} when fitted")
    print(*(f"{name} {np.exp(log):.3f}" for name, log in logs.items()), f"(the true noise is {NOISE})", sep=", ")
    print(f"error of the mean: {error:.3f}; predicted: {deviation.mean():.3f}")
    return float(np.exp(logs["noise"])), error


if __name__ == "__main__":
    main()
