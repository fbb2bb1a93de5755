"""The public surface of the hpctune that is imported, as plain data. Run as a script, it prints that."""

import dataclasses
import inspect
import json

from hpctune import api, marks
from hpctune.cli.app import build


def commands(command=None, name="hpctune"):
    command = command or build()
    found = {
        name: {
            "options": sorted(
                flag
                for parameter in command.params
                if parameter.param_type_name == "option"
                for flag in (*parameter.opts, *parameter.secondary_opts)
            ),
            "required": sum(parameter.required for parameter in command.params),
        }
    }
    for word, subcommand in getattr(command, "commands", {}).items():
        found |= commands(subcommand, f"{name} {word}")
    return found


def parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def functions():
    found = {}
    for module in (api, marks):
        for name in module.__all__:
            value, full_name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(value) or dataclasses.is_dataclass(value):
                found[full_name] = parameters(value)
                continue
            found[full_name] = []
            for member, method in vars(value).items():
                if not member.startswith("_"):
                    found[f"{full_name}.{member}"] = parameters(getattr(method, "fget", method))
    return found


if __name__ == "__main__":
    print(json.dumps({"commands": commands(), "functions": functions()}, indent=1))
