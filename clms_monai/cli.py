"""The `clms` command: it parses flags and calls one function of the Python interface."""

import argparse
import io
import json
import logging
import sys
import traceback
from collections.abc import Sequence
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

import clms_monai
from clms_monai.config.options import COMMAND_OPTIONS
from clms_monai.config.values import Boolean
from clms_monai.errors import InputError, create_unknown_name_error
from clms_monai.redaction import redact_text
from clms_monai.runtime.allocator import allow_allocator_tuning


class _MessageFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        return redact_text(prefix + record.getMessage())


def create_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands, with a flag for each field of their option models."""
    parser = argparse.ArgumentParser(
        prog="clms",
        description="Adapt a segmentation model to a new site's unlabelled scans. For research; not a medical device.",
    )
    parser.add_argument("--version", action="version", version=f"clms-monai {clms_monai.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command, options in COMMAND_OPTIONS.items():
        subparser = subparsers.add_parser(
            command, help=options.__doc__, description=options.__doc__, allow_abbrev=False
        )
        for name, field in sorted(options.model_fields.items(), key=lambda item: not item[1].is_required()):
            _add_flag(subparser, name, field)
        if options.config_name:
            description = f"change an item of {options.config_name}, with # between nested names; VALUE is JSON or text"
            subparser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=description)
    return parser


def _add_flag(parser: argparse.ArgumentParser, name: str, field: FieldInfo) -> None:
    settings: dict[str, Any] = {"required": field.is_required(), "help": field.description, "metavar": field.title}
    if not field.is_required() and field.default is not None:
        settings["help"] += f" (default: {str(field.default).lower().strip('[]')})"
    if field.annotation is bool or Boolean in get_args(field.annotation):
        settings |= {"nargs": "?", "const": True, "metavar": "true|false"}
    elif field.is_required() and get_origin(field.annotation) is list:
        settings |= {"nargs": "+", "action": "extend"}
    spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
    parser.add_argument(*spellings, **settings)


def parse_override(text: str) -> tuple[str, Any]:
    """Split the `KEY=VALUE` of `--set`. A value that is not JSON is text."""
    key, separator, value = text.partition("=")
    if not separator:
        raise InputError(f"--set {text}: must be KEY=VALUE.")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def _run_command(arguments: Sequence[str] | None) -> None:
    namespace, unknown_arguments = create_parser().parse_known_args(arguments)
    flags = vars(namespace)
    command = flags.pop("command")
    options = COMMAND_OPTIONS[command]
    if unknown_arguments:
        valid_flags = [f"--{name}" for name in options.model_fields]
        raise create_unknown_name_error("option", unknown_arguments[0].partition("=")[0], valid_flags)
    overrides = dict(map(parse_override, flags.pop("set", [])))
    values = options.parse(flags).get_given_values()
    for name in values:
        if name in overrides:
            raise InputError(f"{name}: is given both as --{name} and with --set. Give it once.")
    if options.is_distributed:
        clms_monai.join_processes()
    function = getattr(clms_monai, "import_model" if command == "import" else command)
    function(**values, **overrides)
    if options.is_distributed:
        clms_monai.leave_processes()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Case names may hold characters that the locale cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_MessageFormatter())
    logger = logging.getLogger("clms_monai")
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with allow_allocator_tuning():
            _run_command(arguments)
    except (InputError, OSError) as error:
        print(redact_text(f"error: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Stopped. Run the same command again to resume.", file=sys.stderr)
        return 130
    except Exception:
        print(redact_text(traceback.format_exc()), file=sys.stderr)
        return 1
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
    return 0
