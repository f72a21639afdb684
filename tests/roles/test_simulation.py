import re

import numpy as np
import pytest
from role_programs import a, b, parts_of
from support import ROOT, example

import bbrt


@pytest.fixture(scope="module")
def federated():
    return example("federated")


def test_the_split_model_equals_the_whole_one():
    split = example("split_inference")
    asked, difference = split["main"](split["simulated"])
    assert 10 < asked < 90
    assert difference < 1e-5


@pytest.mark.parametrize("network", [{}, {"duplication": 0.5, "delay": (0, 0.3)}])
def test_a_round_is_a_step_of_central_gradient_descent(federated, network):
    shards = federated["make_shards"](5)
    state = federated["simulated"](shards, 20, **network)
    assert state["rounds"] == 20
    np.testing.assert_allclose(state["w"], federated["central"](shards, 20), atol=1e-6)


def test_training_converges_on_a_bad_network_and_a_seed_repeats(federated):
    shards, network = federated["make_shards"](5), {"loss": 0.2, "duplication": 0.2, "delay": (0, 0.5)}
    first, again, other = (federated["simulated"](shards, 60, seed=seed, **network)["w"] for seed in (1, 1, 2))
    best = federated["total_loss"](federated["central"](shards, 500), shards)
    assert max(federated["total_loss"](w, shards) for w in (first, other)) < best + 0.01
    assert first.tolist() == again.tolist() != other.tolist()


def test_nodes_share_their_parts_programs(federated):
    parts, shards = parts_of(federated["federated"]), federated["make_shards"](3)
    _, *clients = bbrt.Simulation.of(parts, {"client": 3}, federated["fillings"](shards)).nodes.values()
    assert len({id(model.program) for client in clients for model in client._models.values()}) == 1


def test_the_network_loses_duplicates_and_delays(monkeypatch):
    def program():
        with a:
            bbrt.send("tick", bbrt.interval(), to=b)

    simulation, arrivals = bbrt.Simulation.of(parts_of(program), loss=0.2, duplication=0.5, delay=(0.1, 0.3)), []
    monkeypatch.setattr(simulation.nodes["b"], "deliver", lambda *_: arrivals.append(divmod(simulation.seconds, 1)))
    simulation.run(2000.5)
    ticks, delays = zip(*arrivals)
    assert len(set(ticks)) == pytest.approx(1600, rel=0.05)
    assert len(ticks) == pytest.approx(2400, rel=0.05)
    assert (min(delays), max(delays)) == pytest.approx((0.1, 0.3), abs=0.01)


def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "roles.md").read_text(), re.DOTALL):
        if "bbrt.ray" not in code:
            exec(code, names)
    np.testing.assert_allclose(names["simulation"].nodes["server"].state["w"], [1, -2], atol=1e-3)


def test_each_node_starts_a_seeds_sequence_afresh():
    def program():
        with a:
            return bbrt.interval() + bbrt.op.RandomUniform(shape=[], seed=1.0)

    parts = parts_of(program)
    first, second = ([output.value % 1 for output in bbrt.Simulation.of(parts).run(3)] for _ in range(2))
    assert first == second
    assert len(set(first)) == 3
