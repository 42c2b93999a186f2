import pytest

from tests.processes import outputs_of_two


@pytest.mark.parametrize(
    ("kind", "last_words"), [("jax", "raised 40 times"), ("torch", "joined True")]
)
@pytest.mark.slow
def test_two_processes_give_one_devices_loss_and_gradients(kind, last_words):
    outputs = outputs_of_two("tests.parallel.ranks", kind, devices=4)
    assert all(last_words in output for output in outputs)
