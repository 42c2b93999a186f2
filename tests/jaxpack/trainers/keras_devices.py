"""Compare a packed run with the stock one under `keras.distribution`.

python -m tests.jaxpack.trainers.keras_devices data|model [RANK PORT]
"""

import sys

import jax


def distribution_of(kind):
    from keras import distribution

    if kind == "data":
        return distribution.DataParallel(auto_shard_dataset=False)
    mesh = distribution.DeviceMesh((2, 2), ["batch", "model"], distribution.list_devices())
    layouts = distribution.LayoutMap(mesh)
    layouts["embedding.*/embeddings"] = layouts["dense.*/kernel"] = None, "model"
    layouts["(query|key|value)/kernel"] = None, "model", None
    return distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")


def main(kind, rank=None, port=None):
    if port:
        jax.distributed.initialize(f"127.0.0.1:{port}", 2, int(rank))
    import keras

    from tests.jaxpack.trainers import keras_runs as k

    keras.distribution.set_distribution(distribution_of(kind))
    # Alone, the two halves of a batch would choose different buckets, or none.
    lengths = [17, 17, 17, 17, 2, 1, 3, 0], [1, 2, 3, 2, 9, 8, 9, 7]
    share = 8 // jax.process_count()
    own = slice(share * jax.process_index(), share * (jax.process_index() + 1))
    batches = [jax.tree.map(lambda x: x[own], k.next_tokens(each)) for each in lengths]
    x, y, weights = batches[1]
    with_a_fault = x | {"padding_mask": x["padding_mask"][:, ::-1]}, y, weights

    def run(model):
        steps = [*batches, with_a_fault, batches[0]]
        history = k.fit(model, (x for x in steps), batch_size=None, steps_per_epoch=len(steps))
        return history, model.test_on_batch(*batches[0])

    stats = k.stats_of_same_run(lambda: k.compiled(k.tagger(dropout=0.25)), run)
    print(stats)


if __name__ == "__main__":
    main(*sys.argv[1:])
