"""`python -m jaxpack`: the commands `demo`, `buckets` and `check`."""

import argparse
import sys

from jaxpack._cli import buckets
from jaxpack._cli.check import command as check
from jaxpack._cli.demo import command as demo

COMMANDS = {"demo": demo, "buckets": buckets, "check": check}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m jaxpack", epilog="With no command, it runs the demo."
    )
    commands = parser.add_subparsers(dest="command")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.PURPOSE, description=module.PURPOSE)
        module.add_arguments(command)
    if not argv or argv[0] not in (*COMMANDS, "-h", "--help"):
        argv = ["demo", *argv]
    args = parser.parse_args(argv)
    try:
        COMMANDS[args.command].run(args)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        sys.exit(f"jaxpack: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
