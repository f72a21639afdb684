"""Batch inference under Ray Data. A model pickles as its compiled file, so no worker compiles it again."""

import numpy as np
import ray

import bbrt


def predict(batch, model):
    return {"id": batch["id"], "label": model(batch["x"])}


def main():
    generator = np.random.default_rng(0)
    weights, x = (generator.normal(size=shape).astype(np.float32) for shape in [(16, 10), (4096, 16)])
    # One thread, because Ray gives each task one CPU.
    model = bbrt.compile(bbrt.trace(lambda x: (x @ weights).argmax(axis=1), bbrt.f32["n", 16]), threads=1)

    rows = ray.data.from_items([{"id": id, "x": row} for id, row in enumerate(x)], override_num_blocks=4)
    results = rows.map_batches(predict, fn_kwargs={"model": model}, batch_size=512).take_all()
    labels = [row["label"] for row in sorted(results, key=lambda row: row["id"])]
    agreement = np.mean(labels == (x @ weights).argmax(axis=1))
    print(f"{len(labels)} rows; {agreement:.1%} of the labels are NumPy's")
    return agreement


if __name__ == "__main__":
    with bbrt.ray.local_cluster():
        main()
