"""The `diffoseg` command. Subcommands import the library only when they run."""

import gc
import io
import os
import sys
from collections import Counter
from importlib import import_module

import click

from diffoseg import __version__
from diffoseg.utils.errors import BAD_INPUT, DiffosegError

_COMMANDS = (
    "demo",
    "check",
    "prepare",
    "train",
    "adapt",
    "predict",
    "measure",
    "evaluate",
    "score",
    "compare",
    "raters",
    "triage",
    "fill",
    "protocol",
    "benchmark",
)


def _refuse_repeats(ctx: click.Context, args: list[str]) -> None:
    """click would keep the last value of an option and drop the others."""
    given = ctx.command.make_parser(ctx).parse_args(list(args))[2]
    for option, count in Counter(given).items():
        harmless = option.multiple or (
            getattr(option, "is_flag", False) and not option.secondary_opts
        )
        if count > 1 and not harmless:
            raise click.UsageError(
                f"{option.opts[0]} is given {count} times, but takes one value. "
                "Give it once, and run the command again for another value.",
                ctx,
            )


class _Commands(click.Group):
    """Finds `command` in the module of the same name, and reports bad input without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"diffoseg.cli.{cmd_name}").command if cmd_name in _COMMANDS else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command is not None and not ctx.resilient_parsing:
            _refuse_repeats(click.Context(command, ctx, name), rest)
        return name, command, rest

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except DiffosegError as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(BAD_INPUT)
        except BrokenPipeError:
            raise
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            click.echo(
                f"Error: {where}{error.strerror or error}.\n"
                "Check the path, its permissions and the free disk space.",
                err=True,
            )
            sys.exit(BAD_INPUT)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def cli() -> None:
    """Learn, draw and score the range of masks that a panel of raters gives."""


def main() -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK", "0") != "0":
        sys.stdout = io.StringIO()  # Under torchrun, the first process speaks for all.
    gc.freeze()  # See `import_quickly`.
    cli(prog_name="diffoseg")
