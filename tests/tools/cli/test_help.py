"""Tests of `--help`."""

import inspect
from argparse import BooleanOptionalAction
from pkgutil import resolve_name

import pytest

from chronorec.tools.cli import build_parser

(SUBPARSERS,) = (action.choices for action in build_parser()._actions if action.choices)


@pytest.mark.parametrize("command", SUBPARSERS)
def test_every_argument_has_help_that_states_the_function_default(command):
    parser = SUBPARSERS[command]
    parameters = inspect.signature(resolve_name(parser.get_default("function"))).parameters
    assert parser.format_help()
    for action in parser._actions:
        assert action.help and not action.help.startswith("default"), action.dest
        default = parameters[action.dest].default if action.dest in parameters else None
        if isinstance(action, BooleanOptionalAction) and default is not None:
            assert f"(default: {'on' if default else 'off'})" in action.help, action.dest
        elif default not in (None, (), inspect.Parameter.empty) and default is not False:
            expected = " ".join(default) if isinstance(default, tuple) else default
            assert f"(default: {expected})" in action.help, action.dest
