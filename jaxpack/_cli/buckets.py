"""`python -m jaxpack buckets FILE`: which buckets suit the lengths in a file."""

import argparse
from pathlib import Path

import numpy as np

from jaxpack._cli import corpus
from jaxpack._core.sizes import round_up, static_count
from jaxpack.data._waste import count_bins, sample_batches, waste_curve

PURPOSE = "Recommend buckets for the lengths in a file."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    corpus.add_arguments(parser)
    add = parser.add_argument
    add("--batch-size", type=int, default=32, help="sequences in a batch (%(default)s)")
    add(
        "--align",
        type=int,
        default=1,
        help="the multiple that each sequence is rounded up to (%(default)s)",
    )
    add("--max-waste", type=float, default=0.1, help="the share of filler to aim for (%(default)s)")
    add("--max-compilations", type=int, default=8, help="the most buckets to try (%(default)s)")
    add("--save", type=Path, metavar="PATH", help="write the recommendation for Buckets.load")


def run(args: argparse.Namespace) -> None:
    for name in ("batch_size", "align", "max_compilations"):
        static_count("--" + name.replace("_", "-"), getattr(args, name))
    if not 0 <= args.max_waste < 1:
        raise ValueError(f"--max-waste must be from 0 to below 1, got {args.max_waste}.")
    if args.save and args.file and args.save.resolve() == args.file.resolve():
        raise ValueError(f"--save would overwrite {args.file}. Give another path.")
    lengths, description = corpus.read_lengths(args.file, **corpus.options_in(args))
    batch_size = min(args.batch_size, len(lengths))
    curve = waste_curve(lengths, batch_size, align=args.align, most=args.max_compilations)
    best = next((choice for choice in curve if choice.waste <= args.max_waste), curve[-1])
    if args.save:
        try:
            best.buckets.save(args.save)
        except OSError as error:
            raise ValueError(f"cannot write {args.save}: {error.strerror}.") from None

    batches = sample_batches(lengths, batch_size, seed=1)
    padding = 1 - batches.sum() / (batches.max(1).sum() * batch_size)
    print(
        f"{description}\n{len(lengths):,} sequences, {lengths.sum():,} tokens: "
        f"median {np.median(lengths):,.0f}, longest {lengths.max():,}.\n"
        f"Shuffled batches of {batch_size}, each padded to its longest, waste {padding:.1%}. "
        "Packed:\n\ncompilations  waste  buckets"
    )
    for choice in curve:
        sizes = list(choice.buckets.sizes[: choice.compilations])
        print(f"{choice.compilations:>12} {choice.waste:>6.1%}  {sizes}")
    print(f"\nRecommended: {best.buckets}")
    if len(best.buckets.sizes) > best.compilations:
        print("The last size holds the worst possible batch, and compiles only if it is needed.")
    if best.waste > args.max_waste:
        print(f"No choice reaches --max-waste {args.max_waste}. Try more --max-compilations.")
    if args.save:
        print(f"Saved. Read it with jaxpack.Buckets.load({str(args.save)!r}).")
    capacity = round_up(
        max(lengths.max(), lengths.sum() * batch_size // len(lengths)), 8 * args.align
    )
    slots = capacity * count_bins(lengths, int(capacity), args.align)
    print(
        "\nIf the number of sequences in a batch may vary, jaxpack.data.PackedBatches with\n"
        f"buckets=[{capacity}] compiles once and wastes {1 - lengths.sum() / slots:.1%}."
    )
