"""Every torch column function on one device. As a program, it runs on the stand-in `npu`."""

import contextlib
import sys

import torch

import torch_bridge
from tests.jaxpack.core.columns.backends import backend_named

TORCH = backend_named("torch")


def embed_all(table):
    """The outputs of each entry point, for a model that looks its tokens up in `table`."""

    def model(features):
        tokens = torch.nn.functional.embedding(features["input_ids"], table)
        if "segment_ids" in features:
            count = len(features["seqlens"])
            return torch_bridge.segment_pool(tokens, features["segment_ids"], num_segments=count)
        return {**features, "token_embeddings": tokens, "sentence_embedding": tokens[:, 0]}

    columns = [TORCH.text([[1, 0], [2, 3]]), TORCH.text([[3, 2, 1], [1, 0, 0]])]
    columns = [{key: value.to(table.device) for key, value in each.items()} for each in columns]
    return (
        *torch_bridge.embed_columns(model, columns, False),
        *torch_bridge.embed_columns_padded(model, columns, 1)[0],
        *torch_bridge.embed_columns_packed(model, columns),
    )


def assert_matches_cpu(device, watch=contextlib.nullcontext):
    def results(table):
        outputs = embed_all(table.requires_grad_())
        total = sum(output.square().sum() for output in outputs)
        return [*outputs, *torch.autograd.grad(total, table)]

    table = torch.randn(4, 2, generator=torch.Generator().manual_seed(0))
    with watch():
        got = results(table.to(device))
    assert all(each.device.type == torch.device(device).type for each in got)
    torch.testing.assert_close([each.detach().cpu() for each in got], results(table))


if __name__ == "__main__":
    from tests.stand_ins import device, npu

    npu.install()
    assert_matches_cpu("npu", device.activations_stay)
    with torch_bridge.column_merging_disabled():
        assert_matches_cpu("npu", device.activations_stay)
    assert not {"sentence_transformers", "transformers"} & set(sys.modules)
