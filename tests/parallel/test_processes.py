import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.processes import output_of


@pytest.mark.parametrize(
    ("kind", "last_words"), [("jax", "raised 40 times"), ("torch", "joined True")]
)
@pytest.mark.slow
def test_two_processes_give_one_devices_loss_and_gradients(kind, last_words):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {
        "JAX_NUM_CPU_DEVICES": "4",
        "JAX_PLATFORMS": "cpu",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }

    def run(rank):
        return output_of("-m", "tests.parallel.ranks", kind, rank, port, **environment)

    with ThreadPoolExecutor(2) as pool:
        assert all(last_words in output for output in pool.map(run, range(2)))
