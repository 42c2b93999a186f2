"""`python -m jaxpack demo [FILE]`."""

import argparse

from jaxpack._cli import corpus
from jaxpack._core.sizes import MAX_COUNT, check_size, static_int

PURPOSE = "Pack real text, check the result, and train on it padded and packed."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    corpus.add_arguments(parser)
    parser.add_argument("--steps", type=int, default=20, help="training steps; 0 skips training")


def run(args: argparse.Namespace) -> None:
    check_size("--steps", static_int("--steps", args.steps), MAX_COUNT)
    sequences, description = corpus.read_corpus(args.file, **corpus.options_in(args))

    # Flax and torch take seconds to import, which a bad file should not have to wait for.
    from jaxpack._cli.demo import packing, training

    print(description)
    packing.report(sequences)
    if args.steps:
        print()
        training.report(sequences, args.steps)
