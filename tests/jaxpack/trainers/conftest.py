import jax
import pytest

# These need their packages, and some run a job when they are imported.
collect_ignore_glob = ["tunix_*.py", "keras_*.py"]


@pytest.fixture(autouse=True)
def _as_tunix_and_keras_are_run():
    """They rely on rank promotion. A learner has threads, which a context would not reach."""
    before = jax.config.jax_numpy_rank_promotion
    jax.config.update("jax_numpy_rank_promotion", "allow")
    yield
    jax.config.update("jax_numpy_rank_promotion", before)
