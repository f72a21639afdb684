"""Federated averaging: clients fit a logistic regression together, on data that never leaves them.

Each round, the server sends its weights, and each client answers with those after one step on its own rows.
"""

import argparse
import time

import numpy as np

import bbrt
from bbrt import f32

FEATURES = 8
STEP = 1.0

server, client = bbrt.Role("server"), bbrt.Role("client")
data = bbrt.Slot("data", returns=(f32["rows", FEATURES], f32["rows"]))


def loss(w, x, y):
    scores = x @ w
    return (np.log(1 + np.exp(scores)) - y * scores).mean()


def federated(period=1, n=None, timeout=0.8):
    with server:
        w, rounds = bbrt.State("w", np.zeros(FEATURES, np.float32)), bbrt.State("rounds", 0)
        here = bbrt.send("model", w.get(after=bbrt.interval(period)), to=client)
    with client:
        x, y = data()
        update = bbrt.send("update", (here - STEP * bbrt.grad(loss)(here, x, y), np.float32(1) * y.size), to=server)
    with server:
        # Weighting by rows makes a round one step on all the data, however it is divided.
        weights, rows = bbrt.collect(update, n, timeout)
        w.set(rows @ weights / rows.sum())
        rounds.set(rounds.get() + 1, after=rows)


def make_shards(clients):
    generator = np.random.default_rng(0)
    truth, shards = generator.normal(size=FEATURES), []
    for index in range(clients):
        x = generator.normal(size=(200 + 50 * (index % 4), FEATURES)).astype(np.float32)
        shards.append((x, (x @ truth + generator.logistic(size=len(x)) > 0).astype(np.float32)))
    return shards


def fillings(shards):
    return {"client": [{"data": lambda shard=shard: shard} for shard in shards]}


def central(shards, steps):
    """Gradient descent on all the data in one place."""
    x, y = (np.concatenate(each).astype(np.float64) for each in zip(*shards))
    w = np.zeros(FEATURES)
    for _ in range(steps):
        w -= STEP * x.T @ (1 / (1 + np.exp(-x @ w)) - y) / len(y)
    return w


def total_loss(w, shards):
    return float(loss(w, *map(np.concatenate, zip(*shards))))


def simulated(shards, rounds, **network):
    parts = bbrt.partition(bbrt.trace(federated))
    simulation = bbrt.Simulation.of(parts, {"client": len(shards)}, fillings(shards), **network)
    simulation.run(seconds=rounds + 0.9)
    return simulation.nodes["server"].state


def on_ray(shards):
    """Kills the first client after five rounds, and trains until the weights fit the others' rows."""
    import ray

    def wait_until(is_done):
        deadline = time.monotonic() + 60
        while not is_done(state := deployment.nodes["server"].state):
            if time.monotonic() > deadline:
                raise TimeoutError(f"training has not finished after {state['rounds']} rounds")
            time.sleep(0.1)
        return state

    # A round does not wait for the last client, so a dead one delays nothing.
    parts = bbrt.partition(bbrt.trace(federated, period=0.1, n=len(shards) - 1, timeout=30))
    goal = total_loss(central(shards[1:], 500), shards[1:]) + 1e-5
    with bbrt.ray.launch(parts, {"client": len(shards)}, fillings(shards)) as deployment:
        wait_until(lambda state: state["rounds"] >= 5)
        ray.kill(deployment.nodes["client0"].actor)
        return wait_until(lambda state: total_loss(state["w"], shards[1:]) < goal)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ray", action="store_true", help="run as Ray actors, and kill a client midway")
    arguments, shards = parser.parse_args(), make_shards(4)

    def report(name, w, rounds):
        print(f"{name}: loss {total_loss(w, shards):.4f} after {rounds} rounds")

    for steps in (0, 60):
        report("central gradient descent", central(shards, steps), steps)
    if arguments.ray:
        report("Ray, with a client killed", **on_ray(shards))
    else:
        report("a perfect network", **simulated(shards, 60))
        report("20% lost and 20% duplicated", **simulated(shards, 60, loss=0.2, duplication=0.2, delay=(0.01, 0.3)))


if __name__ == "__main__":
    main()
