from pathlib import Path

import numpy as np
import pytest
from role_programs import summing_parts
from support import example

import bbrt

ray = pytest.importorskip("ray")


@pytest.fixture(scope="module", autouse=True)
def cluster():
    # Workers import the bbrt under test, even if it is not installed.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(bbrt.__file__).parents[1]))
        with bbrt.ray.local_cluster(num_cpus=2, object_store_memory=100 << 20):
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


def test_a_pickled_model_runs_under_ray_data():
    pytest.importorskip("pyarrow")
    assert example("ray_data")["main"]() > 0.999
