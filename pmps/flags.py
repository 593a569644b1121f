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


def add_run_flags(parser: argparse.ArgumentParser, also: list[str]) -> None:
    """The flags of a command that opens a trained run. What is left out comes from the run."""
    add_flags(
        parser,
        ["device", "precision", "question_column", "steps_column", "answer_column"],
        Settings(precision="float32"),
    )
    helps = {
        "model": "where the run's base model is now, if it has moved",
        "latents": "use this many latents; for colar and latent-sft, at most this many",
        "compression": "colar: ask for this many CoT tokens per latent",
        "max_answer_tokens": "most tokens after 'The answer is:'",
        "max_chain_tokens": "most tokens of written reasoning",
    }
    for name in ["model", *also]:
        kind: dict[str, Any] = {"metavar": "NAME_OR_FOLDER"} if name == "model" else {"type": positive, "metavar": "N"}
        parser.add_argument(flag(name), default=argparse.SUPPRESS, help=f"{helps[name]} (default: the run's)", **kind)


def given_settings(args: argparse.Namespace, leave_out: tuple[str, ...]) -> dict[str, Any]:
    """The settings that were typed. `leave_out` are a command's own flags that only share a setting's name."""
    names = {item.name for item in fields(Settings)} - set(leave_out)
    return {name: value for name, value in vars(args).items() if name in names}
