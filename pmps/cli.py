"""The installed `pmps` command: `pmps train ...` is `python train.py ...`."""

import importlib
import sys

COMMANDS = ("train", "evaluate", "analyze")


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else ""
    if command not in COMMANDS:
        asked = command in ("-h", "--help")
        usage = f"usage: pmps {{{','.join(COMMANDS)}}} [flags]; each has its own --help"
        print(usage, file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    sys.argv[:2] = [f"pmps {command}"]
    importlib.import_module(f"pmps.{command}").main()


if __name__ == "__main__":  # torchrun -m pmps.cli train ...
    main()
