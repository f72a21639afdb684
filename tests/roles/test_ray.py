from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import ray
from role_programs import summing_parts
from support import example

import bbrt


@pytest.fixture(scope="module", autouse=True)
def cluster():
    # Workers import the bbrt under test, even if it is not installed.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(bbrt.__file__).parents[1]))
        with bbrt.ray.local_cluster(num_cpus=2, object_store_memory=100 << 20):
            patch.setattr(ray, "init", mock.Mock(side_effect=AssertionError("Ray's default cluster was started")))
            yield


def test_the_cluster_is_on_loopback_without_the_process_that_probes_for_clouds():
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    assert "dashboard" not in ray._private.worker.global_worker.node.all_processes


def test_the_split_model_equals_the_whole_one():
    split = example("split_inference")
    asked, difference = split["main"](split["on_ray"])
    assert 10 < asked < 90
    assert difference < 1e-5


def test_training_converges_with_a_client_killed_midway():
    federated = example("federated")
    shards = federated["make_shards"](3)
    survivors = federated["central"](shards[1:], 500)
    assert abs(survivors - federated["central"](shards, 500)).max() > 0.05
    np.testing.assert_allclose(federated["on_ray"](shards)["w"], survivors, atol=0.02)


def test_errors_snapshots_and_deaths_reach_the_driver():
    with bbrt.ray.launch(summing_parts()) as deployment:
        sender, receiver = deployment.nodes.values()
        with pytest.raises(bbrt.InputError, match="unknown input 'y'"):
            sender.invoke(y=1)
        empty, round = receiver.snapshot(), sender.invoke([[1, 2]])
        (output,) = deployment.events(timeout=60)
        assert (output.node, output.value.tolist(), output.round) == ("a", [1, 2], round)
        assert receiver.state["total"].tolist() == [1, 2]
        receiver.restore(empty)
        assert receiver.state["total"].tolist() == [0, 0]
        ray.kill(receiver.actor)
        (failure,) = deployment.events(timeout=60)
        assert (failure.node, list(deployment.nodes)) == ("b", ["a"])
        assert "is gone" in str(failure.error)


@pytest.fixture(scope="module")
def summing():
    with bbrt.ray.launch(summing_parts()) as deployment:
        yield deployment


def test_waiting_parks_one_call_on_a_quiet_actor(summing):
    """Ray runs 1,000 calls of an actor at once, so one more for each wait would soon stall it."""
    receiver = summing.nodes["b"]
    with mock.patch.object(receiver, "_actor", mock.Mock(wraps=receiver.actor)) as actor:
        for _ in range(3):
            assert summing.events(timeout=0.2) == []
            round = summing.nodes["a"].invoke([[1, 2]])
            assert [event.round for event in summing.events(timeout=600)] == [round]
    assert actor.wait.remote.call_count <= 1


def test_an_actor_that_is_unavailable_for_a_while_keeps_its_place_and_its_events(summing):
    get, outages = ray.get, iter(range(3))

    def losing_answers(reference):
        _, reports = answer = get(reference)
        if reports and next(outages, None) is not None:
            raise ray.exceptions.ActorUnavailableError("the network is down", None)
        return answer

    round = summing.nodes["a"].invoke([[1, 2]])
    with mock.patch.object(ray, "get", losing_answers):
        assert [event.round for event in summing.events(timeout=60)] == [round]
    assert (list(outages), list(summing.nodes)) == ([], ["a", "b"])


@pytest.mark.parametrize("words", ["shut down", "stopped"])
def test_use_after_the_end_raises_and_starts_no_cluster(summing, words, monkeypatch):
    if words == "stopped":
        summing.stop()
    monkeypatch.setattr(ray, "is_initialized", lambda: False)  # which is when Ray calls `init` by itself
    node = summing.nodes["a"]
    uses = [summing.events, node.snapshot, lambda: node.actor, lambda: node.state, lambda: node.restore(b"")]
    for use in [*uses, lambda: node.invoke([[1, 2]]), lambda: summing.events(timeout=1)]:
        with pytest.raises(bbrt.RunError, match=words):
            use()
    summing.stop()
    ray.init.assert_not_called()


def test_a_pickled_model_runs_under_ray_data():
    assert example("ray_data")["main"]() > 0.999
