"""The `msgxfer` command. It uses the library's public API only."""

import argparse
import sys
from collections.abc import Sequence

import msgxfer
from msgxfer import __version__
from msgxfer.cli import bench, info
from msgxfer.cli.errors import CommandError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="msgxfer", description="Check and measure msgxfer on your machines."
    )
    parser.add_argument("--version", action="version", version=f"msgxfer {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in {"bench": bench, "info": info}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except (CommandError, msgxfer.Error, OSError, MemoryError) as error:
        reason = str(error).replace(" ssl=", " --tls options")  # The library names its own option.
        print(f"msgxfer {args.command}: {reason or 'out of memory'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
