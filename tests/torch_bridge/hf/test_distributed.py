"""Two real processes get the mean of their padded gradients, however weights are held."""

import datetime
import itertools
import sys

import pytest
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from tests.processes import ROOT, output_of
from tests.test_docs import examples
from tests.torch_bridge.hf import shrink, tiny
from tests.torch_bridge.hf.tiny import torch
from torch_bridge import hf

# For each step, the lengths on the two ranks. In the last, one rank has run out of data.
STEPS = [[(7, 3, 12), (9, 4)], [(60, 2, 3, 2, 2), (4, 3)], [(5, 5), (3, 11, 6)], [(0, 0), (4, 8)]]


def with_ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model, static_graph=True)


def with_fsdp2(model):
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fsdp.fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return model


def with_fsdp1(model):
    policy = ModuleWrapPolicy([type(model.model.layers[0])])
    cpu = torch.device("cpu")
    return fsdp.FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=cpu, use_orig_params=True
    )


def with_units_inside(model):
    """The output layer and the convolutions gather their own weights, each time they are called."""
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for module in (model.lm_head, *(x.conv for x in model.model.layers if hasattr(x, "conv"))):
        fsdp.fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return with_fsdp2(model)


def like_zero_3(model):
    """As in DeepSpeed, weights have an id, and all ranks meet when a module is called."""

    def meet(index):
        indices = [torch.tensor(0), torch.tensor(0)]
        torch.distributed.all_gather(indices, torch.tensor(index))
        assert indices == [index, index], "the ranks gather different weights"

    for index, module in enumerate(model.modules()):
        for weight in module.parameters(recurse=False):
            weight.ds_id = index
            module.register_forward_pre_hook(lambda *_, index=index: meet(index))
    return with_ddp(model)


def batch(lengths):
    ids, mask = (x.cpu() for x in tiny.batch("right", lengths))
    return ids, mask, mask * (mask.cumsum(1) > 1)


def plain_loss(model, ids, mask, scored):
    return model(
        ids, mask, labels=ids.masked_fill(scored == 0, -100), num_items_in_batch=1, use_cache=False
    ).loss


def response_loss(model, ids, mask, scored):
    return -hf.response_log_probs(model, ids, mask, scored, chunk_size=4).log_probs.sum()


def loss_in_parts(model, ids, mask, scored):
    """The ranks have different numbers of parts."""
    budget = max(12, int(mask.sum(1).max()))
    return -hf.response_log_probs(model, ids, mask, scored, max_tokens=budget).log_probs.sum()


def whole_weights(model):
    if isinstance(model, fsdp.FullyShardedDataParallel):
        with model.summon_full_params(model):
            return [x.detach().clone() for x in model.parameters()]
    return [x.full_tensor() if hasattr(x, "full_tensor") else x for x in model.parameters()]


def train(model, loss_of_step):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step in STEPS:
        loss_of_step(step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return whole_weights(model)


def compare(rank, wrap, loss, checkpointing):
    padded, packed = (shrink.model("lfm2", tie_word_embeddings=False).train() for _ in range(2))
    expected = train(
        padded, lambda step: sum(plain_loss(padded, *batch(x)) for x in step if any(x)) / 2
    )
    if checkpointing:
        packed.gradient_checkpointing_enable()
    shapes = tiny.watch(packed)
    packed = wrap(hf.enable_packing(packed) if loss is plain_loss else packed)
    got = train(packed, lambda step: loss(packed, *batch(step[rank])))
    assert {rows for rows, _ in shapes} == {1}
    torch.testing.assert_close(
        got, expected, atol=1e-5, rtol=1e-5, msg=lambda x: f"{wrap}, {loss}: {x}"
    )


def compare_the_manuals_update():
    """Every rank has the whole batch. With one row, the second rank's only part is empty."""
    manual = {}
    for code in examples(ROOT / "docs" / "micro_batches.md"):
        exec(code if "def update" not in code else code.partition("\nconfig =")[0], manual)
    rollouts = {name: torch.tensor(x) for name, x in manual["batch"].items()}
    padded, packed = (tiny.model("llama", "CausalLM", vocab_size=100).cpu() for _ in range(2))
    packed = torch.nn.parallel.DistributedDataParallel(packed)
    exchanges = []

    def counted(group, bucket):
        exchanges.append(bucket.index())
        return allreduce_hook(group, bucket)

    packed.register_comm_hook(None, counted)
    optimizers = [torch.optim.SGD(x.parameters(), 0.1) for x in (padded, packed)]
    for rows in (16, 1, 7):
        batch = {name: x[:rows] for name, x in rollouts.items()}
        logits = padded(batch["ids"], batch["mask"]).logits.roll(1, 1)
        log_probs = logits.log_softmax(-1).gather(-1, batch["ids"][..., None])[..., 0]
        (-log_probs * batch["advantages"][:, None])[batch["responses"]].mean().backward()
        optimizers[0].step()
        optimizers[0].zero_grad()
        batch["old"] = log_probs.detach() * batch["responses"]
        manual["update"](packed, optimizers[1], batch, max_tokens=64)
    torch.testing.assert_close(whole_weights(packed), whole_weights(padded), atol=1e-5, rtol=1e-5)
    assert exchanges.count(0) == 3


def run_rank(rank, store):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=90)
    torch.distributed.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    wrappers = with_ddp, with_fsdp2, with_fsdp1, with_units_inside, like_zero_3
    ways = wrappers, (plain_loss, response_loss), (False, True)
    for case in itertools.product(*ways):
        compare(rank, *case)
    for wrap in (torch.nn.parallel.DistributedDataParallel, with_fsdp2, with_fsdp1):
        compare(rank, wrap, loss_in_parts, False)
    compare_the_manuals_update()
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_learn_the_padded_weights(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    output_of("-m", __name__, f"file://{tmp_path}/store", GLOO_SOCKET_IFNAME=loopback)


if __name__ == "__main__":
    torch.multiprocessing.spawn(run_rank, (sys.argv[1],), nprocs=2)
