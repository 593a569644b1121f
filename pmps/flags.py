"""Command lines, made from the fields of Settings."""

import argparse
import sys
from dataclasses import fields
from typing import Any, NoReturn

from pmps.settings import Settings, flag, make_settings


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def add_flags(parser: argparse.ArgumentParser, names: list[str], shown: Settings) -> None:
    """Flags for some settings. Only those that the user types appear in the result."""
    for item in fields(Settings):
        if item.name in names:
            value = getattr(shown, item.name)
            options: dict[str, Any] = {"type": item.type, "choices": item.metadata.get("choices")}
            if item.type is bool:
                options = {"action": argparse.BooleanOptionalAction}
            elif isinstance(value, tuple):
                options, value = {"nargs": "+", "metavar": "NAME_OR_FILE"}, " ".join(value)
            elif not options["choices"]:
                options["metavar"] = {int: "N", float: "X", str: "TEXT"}[type(item.default)]
            text = item.metadata["help"] + (f" (default: {value})" if value != "" else "")
            parser.add_argument(flag(item.name), default=argparse.SUPPRESS, help=text.replace("%", "%%"), **options)


def parse_flags(arguments: list[str] | None = None) -> dict[str, Any]:
    """The settings that the command line gives."""
    arguments = sys.argv[1:] if arguments is None else arguments
    first = Parser(add_help=False, allow_abbrev=False)  # so that --help shows this model's and method's defaults
    add_flags(first, ["model", "method"], Settings())
    chosen = make_settings(**vars(first.parse_known_args(arguments)[0]))
    parser = Parser(description="Train PMPS or a comparison method.", usage="%(prog)s [flags]", allow_abbrev=False)
    add_flags(parser, [item.name for item in fields(Settings)], chosen)
    return vars(parser.parse_args(arguments))
