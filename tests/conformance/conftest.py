import pickle

import pytest
from onnx_cases import pickled_cases

CASES = pytest.StashKey[dict]()


def pytest_generate_tests(metafunc):
    if "case_name" in metafunc.fixturenames:
        cases = metafunc.config.stash[CASES] = pickled_cases(metafunc.config.cache.mkdir("onnx_cases"))
        metafunc.parametrize("case_name", cases)


@pytest.fixture
def case(case_name, pytestconfig):
    return pickle.loads(pytestconfig.stash[CASES][case_name])
