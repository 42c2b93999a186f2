import pytest

from jaxpack.data import PackedBatches


@pytest.fixture(autouse=True, scope="package")
def _told_of_the_default_order():
    """The notice comes once in a process, and would land in the log of the first test."""
    PackedBatches([[1]], buckets=1)
