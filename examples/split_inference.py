"""Split inference: a device runs a model's first layers, and asks a server only when its own guess is unsure."""

import argparse

import numpy as np

import bbrt
from bbrt import f32

FEATURES, HIDDEN, CLASSES = 32, 64, 4
SURE = 0.6

device, server = bbrt.Role("device"), bbrt.Role("server")


def make_model():
    """A stand-in for an exported network, and a small head for the device that imitates it from the first layer."""
    generator = np.random.default_rng(0)
    sizes = [(FEATURES, HIDDEN), (HIDDEN, 512), (512, CLASSES)]
    first, second, third = (generator.normal(0, 2 / rows**0.5, (rows, columns)).astype("f") for rows, columns in sizes)

    def network(x):
        hidden = np.tanh(x @ first)
        return {"logits": np.tanh(0.3 * hidden @ second) @ third * 2}

    x = generator.normal(size=(2000, FEATURES)).astype("f")
    head = np.linalg.lstsq(np.tanh(x @ first), network(x)["logits"])[0]
    return bbrt.trace(network, f32["n", FEATURES]), head


def make_parts(model, head):
    front, back = map(bbrt.from_onnx, bbrt.split(model, at=["tanh"]))

    def classify(x):
        with device:
            hidden = front(x)
            guess = bbrt.op.Softmax(hidden @ head)
            is_sure = guess.max() >= SURE
            activations = bbrt.send("activations", hidden, to=server, when=~is_sure)
        with server:
            logits = bbrt.send("logits", back(activations), to=device)
        return {"guess": guess, "is_sure": is_sure, "logits": logits}

    return bbrt.partition(bbrt.trace(classify, f32[1, FEATURES]))


def gathered(rounds, events):
    """The outputs of each invocation, by name."""
    outputs = {round: {} for round in rounds}
    for event in events:
        if isinstance(event, bbrt.Failure):
            raise event.error
        outputs[event.round][event.name] = event.value
    return list(outputs.values())


def simulated(parts, rows):
    simulation = bbrt.Simulation.of(parts, delay=(0.01, 0.05))
    rounds = [simulation.nodes["device"].invoke(x=row[None]) for row in rows]
    return gathered(rounds, simulation.run(seconds=1))


def on_ray(parts, rows):
    with bbrt.ray.launch(parts) as deployment:
        rounds = [deployment.nodes["device"].invoke(x=row[None]) for row in rows]
        events = deployment.events()
        while not all(each["is_sure"] or "logits" in each for each in gathered(rounds, events)):
            if not (more := deployment.events(timeout=60)):
                raise TimeoutError("the server does not answer")
            events += more
    return gathered(rounds, events)


def main(run):
    model, head = make_model()
    rows = np.random.default_rng(1).normal(size=(100, FEATURES)).astype("f")
    whole, answers = bbrt.compile(model), run(make_parts(model, head), rows)
    asked = [(each["logits"], whole(row[None])) for each, row in zip(answers, rows) if not each["is_sure"]]
    difference = max(abs(split - expected).max() for split, expected in asked)
    agreement = np.mean([each.get("logits", each["guess"]).argmax() for each in answers] == whole(rows).argmax(axis=1))
    print(f"the server answered {len(asked)} of {len(rows)} inputs, at most {difference:.1e} from the whole model")
    print(f"{agreement:.0%} of all labels are those of the whole model")
    return len(asked), difference


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ray", action="store_true", help="run as Ray actors")
    main(on_ray if parser.parse_args().ray else simulated)
