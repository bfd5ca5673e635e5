"""What all commands share: their order, repeated options, and errors without a traceback."""

import gc
import sys
from collections import Counter

import click

import diffoseg
from diffoseg.utils.errors import BAD_INPUT, DiffosegError


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """click would keep the last value of an option and drop the others."""
        for option, count in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            is_flag = getattr(option, "is_flag", False) and not option.secondary_opts
            if count > 1 and not (option.multiple or is_flag):
                raise click.UsageError(
                    f"{option.opts[0]} is given {count} times, but takes one value. "
                    "Give it once, and run the command again for another value.",
                    ctx,
                )
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> None:
        if not gc.isenabled():  # `main` has paused it until the command's libraries are imported.
            getattr(diffoseg, str(self.name))
            gc.freeze()
            gc.enable()
        super().invoke(ctx)


class _Commands(click.Group):
    command_class = _Command

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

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
@click.version_option(diffoseg.__version__)
def cli() -> None:
    """Learn, draw and score the range of masks that a panel of raters gives."""


command = cli.command()
