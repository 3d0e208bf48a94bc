"""Refuses an option that takes one value and is given twice, of which only the last would count."""

from collections import Counter
from typing import Any

from typer import Context
from typer.core import TyperGroup

from sonic.core.errors import SonicError


class GroupRefusingRepeats(TyperGroup):
    """A group of commands that checks the options of each before it runs."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        if command is not None:
            _check_options(command, ctx, rest)
        return name, command, rest


def _check_options(command: Any, parent: Any, arguments: list[str]) -> None:
    # A resilient parser leaves all other mistakes to the real one, which follows.
    context = Context(command, parent=parent, resilient_parsing=True)
    _, _, given = command.make_parser(context).parse_args(list(arguments))
    for option, count in Counter(given).items():
        has_a_value = not getattr(option, "is_flag", False) or option.secondary_opts
        if count > 1 and has_a_value and not option.multiple:
            name = "/".join([option.opts[0], *option.secondary_opts])
            compare = ", or compare machines with sonic whatif" if name == "--machine" else ""
            raise SonicError(
                f"{name} is given {count} times, and takes one value. Give it once{compare}."
            )
