import pickle

import pytest

from bbrt.program import Port


def test_a_port_behaves_as_a_named_tuple():
    port = Port("x", 1, (2,), 3, axes=(4,), late=True)
    assert port == ("x", 1, (2,), 3, (4,), -1, True, None, None) == pickle.loads(pickle.dumps(port))
    assert (port.region, port._replace(region=5).region, port._asdict()["default"]) == (3, 5, -1)


@pytest.mark.parametrize(
    "values, named", [(range(4), {}), (range(10), {}), (range(5), {"name": "x"}), (range(5), {"unknown": 0})]
)
def test_its_fields_must_each_be_given_once(values, named):
    with pytest.raises(TypeError, match="a Port has the fields name, element"):
        Port(*values, **named)
