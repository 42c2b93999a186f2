"""`python -m jaxpack`: the demo, and the commands `buckets` and `check`."""

import argparse
import sys
from pathlib import Path

from jaxpack.demo import buckets
from jaxpack.demo.check import command as check
from jaxpack.demo.corpus import read_sequences


def demo(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m jaxpack",
        description="Pack real text, check the result, and train on it padded and packed.",
        epilog="To choose buckets for your data: python -m jaxpack buckets FILE. "
        "To test and time this machine's kernels: python -m jaxpack check.",
    )
    parser.add_argument(
        "file",
        nargs="?",
        type=Path,
        metavar="FILE",
        help='one sequence a line, or JSON Lines with "text" or "input_ids" '
        "(default: the standard library's docstrings)",
    )
    parser.add_argument("--steps", type=int, default=20, help="training steps; 0 skips training")
    arguments = parser.parse_args(argv)
    if arguments.steps < 0:
        raise ValueError(f"--steps must be at least 0, got {arguments.steps}.")
    sequences = read_sequences(arguments.file)

    # Flax and torch take seconds to import, which a bad file should not have to wait for.
    from jaxpack.demo import packing, training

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
    except (ValueError, OSError) as error:
        sys.exit(f"jaxpack: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
