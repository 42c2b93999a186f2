import asyncio
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import jaxpack
from tests.jaxpack.core.columns.backends import backend_named, notes


def merges(backend):
    return backend.api.merge_feature_batches([backend.text([[1]])] * 2) is not None


def test_blocks_nest_and_log_nothing(backend, caplog):
    with backend.api.column_merging_disabled():
        with backend.api.column_merging_disabled():
            assert not merges(backend)
        assert not merges(backend)
    assert merges(backend)
    assert not notes(caplog)


def test_an_exception_restores_merging(backend):
    with pytest.raises(KeyError), backend.api.column_merging_disabled():
        raise KeyError
    assert merges(backend)


def test_another_thread_still_merges(backend):
    with ThreadPoolExecutor(1) as pool, backend.api.column_merging_disabled():
        assert pool.submit(merges, backend).result()
        assert not merges(backend)


def test_another_task_still_merges(backend):
    async def inside():
        with backend.api.column_merging_disabled():
            await asyncio.sleep(0)
            return merges(backend)

    async def outside():
        return merges(backend)

    async def both():
        return await asyncio.gather(inside(), outside())

    assert asyncio.run(both()) == [False, True]


@pytest.fixture
def merges_under_jit():
    column = backend_named("jax").text([[1]])
    jitted = jax.jit(lambda column: jaxpack.merge_feature_batches([column, column]))
    return lambda: jitted(column) is not None


def test_a_jitted_function_is_traced_again(merges_under_jit):
    assert merges_under_jit()
    with jaxpack.column_merging_disabled():
        assert not merges_under_jit()
    assert merges_under_jit()


def test_tasks_that_overlap_leave_no_wrong_trace_in_the_cache(merges_under_jit):
    async def inside(turns):
        with jaxpack.column_merging_disabled():
            for _ in range(turns):
                await asyncio.sleep(0)
            return merges_under_jit()

    async def outside():
        merges_under_jit()

    async def overlap():
        return await asyncio.gather(inside(1), outside(), inside(2))

    assert asyncio.run(overlap()) == [False, None, False]
    assert merges_under_jit()
