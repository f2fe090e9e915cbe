"""The class of every command, which refuses an option that is repeated with another value."""

import copy
from typing import Any

from typer.core import TyperCommand, TyperOption

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput


class StrictCommand(TyperCommand):
    """A command that refuses `--arch A --arch B`, of which Typer would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # To learn every value that an option was given, we parse the arguments once beforehand,
        # with a copy of this command in which any option may be repeated.
        lenient = copy.copy(self)
        lenient.params = [copy.copy(parameter) for parameter in self.params]
        single_valued = [
            option
            for option in lenient.params
            if isinstance(option, TyperOption) and not (option.multiple or option.count)
        ]
        for option in single_valued:
            option.multiple = True
        given, _, _ = lenient.make_parser(ctx).parse_args(list(args))
        for option in single_valued:
            values = list(dict.fromkeys(given.get(str(option.name), ())))
            if len(values) > 1:
                name = max(option.opts, key=len)
                raise InvalidInput(
                    f"{name} is given more than once, as {brief(values[0])} and "
                    f"{brief(values[1])}, but it takes one value. Run the command once for each."
                )
        return super().parse_args(ctx, args)
