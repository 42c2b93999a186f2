from importlib.util import find_spec

import pytest

from tests.processes import output_of, outputs_of_two

pytestmark = pytest.mark.skipif(not find_spec("keras"), reason="needs keras")
COUNTS = "calls: 4 packed, 1 padded"
JOB = "tests.jaxpack.trainers.keras_devices"


def test_a_model_that_is_split_over_a_mesh_gives_the_stock_run():
    environment = {"KERAS_BACKEND": "jax", "JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    assert COUNTS in output_of("-m", JOB, "model", **environment)


def test_two_processes_agree_on_each_bucket_and_fault():
    outputs = outputs_of_two(JOB, "data", devices=2, KERAS_BACKEND="jax")
    first, second = (output[output.index("calls:") :] for output in outputs)
    assert first == second
    assert COUNTS in first
