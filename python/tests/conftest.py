import pytest
import torch

from ranks import Ranks


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")
    config.addinivalue_line("markers", "gpu_only: a collective test that has no CPU form")
    config.addinivalue_line("markers", "slow: is left to `make test-training`")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        devices = [] if metafunc.definition.get_closest_marker("gpu_only") else ["cpu"]
        devices.append(pytest.param("cuda", marks=pytest.mark.gpu))
        metafunc.parametrize("device", devices)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="there is no GPU"))


@pytest.fixture(scope="session")
def ranks_by_device():
    all_ranks = {device: Ranks(device) for device in ("cpu", "cuda")}
    yield all_ranks
    for ranks in all_ranks.values():
        ranks.stop()


@pytest.fixture
def ranks(ranks_by_device, device):
    return ranks_by_device[device]
