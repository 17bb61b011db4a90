"""Rejecting `--preset quick --preset paper`, of which the parser would keep only the last value."""

from copy import copy
from typing import Any

from typer.core import TyperCommand, TyperOption

from harness.utils.errors import InputError


class SingleValueCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        parser = self.make_parser(ctx)
        options = [copy(param) for param in self.params if isinstance(param, TyperOption) and not param.multiple]
        for option in options:
            option.multiple = True
            option.add_to_parser(parser, ctx)
        parsed, _, _ = parser.parse_args(list(args))
        for option in options:
            if len(values := dict.fromkeys(parsed.get(option.name or "", ()))) > 1:
                raise InputError(
                    f"{option.opts[0]} takes one value, but got {' and '.join(map(str, values))}. "
                    "Run one command for each."
                )
        return super().parse_args(ctx, args)
