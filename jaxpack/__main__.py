"""`python -m jaxpack`: the demo, and the commands `buckets` and `check`."""

import argparse
import sys

from jaxpack._cli import buckets, corpus
from jaxpack._cli.check import command as check


def demo(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m jaxpack",
        description="Pack real text, check the result, and train on it padded and packed.",
        epilog="To choose buckets for your data: python -m jaxpack buckets FILE. "
        "To test and time this machine's kernels: python -m jaxpack check.",
    )
    corpus.add_arguments(parser)
    parser.add_argument("--steps", type=int, default=20, help="training steps; 0 skips training")
    arguments = parser.parse_args(argv)
    if arguments.steps < 0:
        raise ValueError(f"--steps must be at least 0, got {arguments.steps}.")
    sequences, description = corpus.from_arguments(arguments)

    # Flax and torch take seconds to import, which a bad file should not have to wait for.
    from jaxpack._cli.demo import packing, training

    print(description)
    packing.report(sequences)
    if arguments.steps:
        print()
        training.report(sequences, arguments.steps)


def main(argv: list[str]) -> None:
    try:
        if argv[:1] == ["buckets"]:
            buckets.main(argv[1:])
        elif argv[:1] == ["check"]:
            check.main(argv[1:])
        else:
            demo(argv)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        sys.exit(f"jaxpack: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
