import pytest

from tests.processes import outputs_of_two, python

pytest.importorskip("tunix")

JOBS = "tests.jaxpack.trainers.tunix_ranks"


def test_a_mesh_with_sharded_weights():
    done = python("-m", JOBS, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu")
    assert done.returncode == 0, done.stderr[-6000:]
    for line in ("sft 3 packed 1 padded", "dpo 2 packed 0 padded", "grpo 2 packed 0 padded"):
        assert line in done.stdout
    # XLA says this if it must gather a whole array, as with tokens split over the weights' axis.
    assert "Involuntary full rematerialization" not in done.stderr


def test_two_processes_agree_on_each_bucket_and_on_the_batch_that_runs_padded():
    first, second = (x[x.index("sft ") :] for x in outputs_of_two(JOBS, devices=1))
    assert first == second
    assert first.startswith("sft 3 packed 1 padded")
    assert "dpo 2 packed 0 padded" in first
