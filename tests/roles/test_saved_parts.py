import pickle
from pathlib import Path

import pytest
from processes import run_python
from role_programs import pair, parts_of, resealed, sent_by, summing, summing_parts

import bbrt

FROZEN = Path(__file__).parent / "frozen"


def test_a_saved_part_runs_without_onnx(tmp_path):
    for role, part in summing_parts().items():
        part.save(tmp_path / role)
    printed = run_python(
        """
        import sys
        sys.modules["onnx"] = sys.modules["ray"] = None
        import bbrt
        simulation = bbrt.Simulation.of({"a": sys.argv[1], "b": sys.argv[2]})
        simulation.nodes["a"].invoke([[1, 2], [3, 4]])
        print(simulation.run(1)[0].value, [name for name in sys.modules if "bbrt.compiler" in name])
        """,
        tmp_path / "a",
        tmp_path / "b",
    )
    assert printed == "[4. 6.] []\n"


def test_a_restored_node_continues_and_still_knows_duplicates():
    sender, receiver = pair(summing_parts())
    first = sent_by(sender, [[1, 2]])
    receiver.deliver("a", first)
    successor = pair(pickle.loads(pickle.dumps(summing_parts())))[1]
    successor.restore(receiver.snapshot())
    for data in first, sent_by(sender, [[10, 20]]):
        successor.deliver("a", data)
    for event in receiver.poll(0) + successor.poll(0):
        sender.deliver("b", event.data)
    assert [event.value.tolist() for event in sender.poll(0)] == [[1, 2], [11, 22]]
    for other in sender, pair(parts_of(summing, bbrt.f32[1, 2]))[1]:
        with pytest.raises(bbrt.ModelError, match="the snapshot is of role 'b' in the program"):
            other.restore(receiver.snapshot())


@pytest.mark.parametrize("name", ["b.part", "b.state"])
def test_damage_is_refused(name):
    data, node = (FROZEN / name).read_bytes(), bbrt.Node(FROZEN / "b.part", "b", {"a": ["a"]})
    read = bbrt.Part.load if name == "b.part" else node.restore
    for at in range(0, len(data), 3):
        for damaged in data[:at], data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]:
            with pytest.raises(bbrt.ModelError, match=r"is not|truncated|damaged|in format"):
                read(damaged)
    with pytest.raises(bbrt.ModelError, match="in format 2, and this bbrt reads format 1"):
        read(data[:8] + b"\2" + data[9:])
    assert node.state["total"].tolist() == [0, 0]


def test_files_of_format_1_stay_readable():
    """The part is b of `summing`, the state is its own after one row of (1, 2), and the message holds (10, 20)."""
    node = bbrt.Node(FROZEN / "b.part", "b", {"a": ["a"]}, incarnation=0)
    node.restore((FROZEN / "b.state").read_bytes())
    node.deliver("a", (FROZEN / "rows.message").read_bytes())
    assert node.state["total"].tolist() == [11, 22]
    assert node.poll(0) == [bbrt.Message("a", (FROZEN / "total.message").read_bytes())]


def test_a_snapshot_of_format_1_still_knows_duplicates():
    node = bbrt.Node(FROZEN / "b.part", "b", {"a": ["a"]})
    node.restore((FROZEN / "b.state").read_bytes())
    second = (FROZEN / "rows.message").read_bytes()
    for data in resealed(second[:32] + (1).to_bytes(8, "little") + second[40:]), second, second:
        node.deliver("a", data)
    assert node.state["total"].tolist() == [11, 22]
