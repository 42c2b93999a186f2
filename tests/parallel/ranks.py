"""One process of a two-process run on loopback: `python -m tests.parallel.ranks KIND RANK PORT`."""

import functools
import sys


def jax_rank(rank, port):
    import jax

    import jaxpack.data

    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)

    import chex
    import pytest

    from tests.parallel import job

    assert jaxpack.plan([[1, 0]]).capacity == 1
    expected = job.on_one_device()
    too_many, lost = job.overflowing()
    mesh = jax.sharding.Mesh(jax.devices(), "rows")
    rows = jax.NamedSharding(mesh, jax.P("rows"))
    ids, masks, too_many = (
        jax.make_array_from_process_local_data(rows, x[4 * rank : 4 * rank + 4])
        for x in (job.IDS, job.MASKS, too_many)
    )
    for step in map(job.step, (job.loss, job.mapped_loss(mesh))):
        found = jax.device_get(step(job.PARAMETERS, ids, masks))
        chex.assert_trees_all_close(found, expected, atol=1e-5)
        assert step(job.PARAMETERS, ids, too_many)[0][1] == lost
    # Only the last device's rows do not fit, and both processes must learn of it.
    raised = 0
    for loss in (functools.partial(job.loss, check=True), job.mapped_loss(mesh, check=True)):
        step = job.step(loss)
        for _ in range(20):
            with pytest.raises(jax.errors.JaxRuntimeError, match="needs 120 slots"):
                jax.block_until_ready(step(job.PARAMETERS, ids, too_many))
            raised += 1
            found = jax.device_get(step(job.PARAMETERS, ids, masks))
            chex.assert_trees_all_close(found, expected, atol=1e-5)
    print("raised", raised, "times")


def torch_rank(rank, port):
    import torch
    from torch import distributed

    import torch_bridge as bridge

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(11, 8)
            self.head = torch.nn.Linear(8, 11)

        def forward(self, ids, mask):
            layout = bridge.plan(mask)
            ids = bridge.pack(ids, layout)
            segments = layout.segment_ids
            x = self.table(ids).view(-1, 2, 4)
            logits = self.head(bridge.segment_attention(x, x, x, segments, causal=True).flatten(1))
            labels = bridge.next_token_labels(ids, segments)
            total = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
            return total, (labels != -100).sum()

    distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = Model()
    ids = torch.randint(11, (4, 9))
    mask = torch.arange(9) < torch.tensor([[9], [8], [2], [0]])
    total, count = model(ids, mask)
    expected = torch.autograd.grad(total / count, list(model.parameters()))

    own = slice(2 * rank, 2 * rank + 2)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    total, count = parallel(ids[own], mask[own])
    distributed.all_reduce(count)
    (total * distributed.get_world_size() / count).backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected))

    layout = bridge.plan(mask, align=4)
    shard = bridge.zigzag_split(bridge.pack(ids, layout), layout, parts=2)[rank]
    shards = [torch.empty_like(shard) for _ in range(2)]
    distributed.all_gather(shards, shard)
    joined = bridge.zigzag_join(torch.stack(shards), layout, parts=2)
    print("joined", torch.equal(bridge.unpack(joined, layout), ids * mask))
    distributed.destroy_process_group()


if __name__ == "__main__":
    {"jax": jax_rank, "torch": torch_rank}[sys.argv[1]](*map(int, sys.argv[2:]))
