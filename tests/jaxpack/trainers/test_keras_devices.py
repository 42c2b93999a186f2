import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from tests.processes import output_of

pytestmark = pytest.mark.skipif(not find_spec("keras"), reason="needs keras")
COUNTS = "calls: 4 packed, 1 padded"


def run(*arguments, devices):
    return output_of(
        *("-m", "tests.jaxpack.trainers.keras_devices", *arguments),
        KERAS_BACKEND="jax",
        JAX_NUM_CPU_DEVICES=str(devices),
        JAX_PLATFORMS="cpu",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )


def test_a_model_that_is_split_over_a_mesh_gives_the_stock_run():
    assert COUNTS in run("model", devices=4)


def test_two_processes_agree_on_each_bucket_and_fault():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda rank: run("data", rank, port, devices=2), range(2)))
    first, second = (output[output.index("calls:") :] for output in outputs)
    assert first == second
    assert COUNTS in first
