import pytest

from tests.processes import output_of, outputs_of_two

pytest.importorskip("tunix")

JOBS = "tests.jaxpack.trainers.tunix_ranks"


def test_a_mesh_with_sharded_weights():
    output = output_of("-m", JOBS, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu")
    for line in ("sft 3 packed 1 padded", "dpo 2 packed 0 padded", "grpo 2 packed 0 padded"):
        assert line in output


def test_two_processes_agree_on_each_bucket_and_on_the_batch_that_runs_padded():
    first, second = (x[x.index("sft ") :] for x in outputs_of_two(JOBS, devices=1))
    assert first == second
    assert first.startswith("sft 3 packed 1 padded")
