"""What the installed matchserve offers under each public name, and what it requires of a caller."""

import argparse
import inspect

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as triton

import matchserve
import matchserve_plugins
from matchserve_cli.main import parser
from matchserve_plugins.operators import OPERATORS, REDUCTIONS

PROTOCOLS = {"__len__", "__enter__", "__exit__", "__aenter__", "__aexit__"}


def entry(offers, requires=()):
    return {"offers": sorted(offers), "requires": sorted(requires)}


def python_names():
    names = {"plugins": entry([*OPERATORS.values(), *(f"reduction {name}" for name in REDUCTIONS)])}
    for package in matchserve, matchserve_plugins:
        for name in package.__all__:
            label, value = f"{package.__name__}.{name}", getattr(package, name)
            if not inspect.isclass(value):
                names[f"{label}()"] = _arguments(value)
            elif issubclass(value, Exception):
                names[label] = entry(f"is a {base.__name__}" for base in value.__mro__[1:-2])
            else:
                members = [member for member in dir(value) if not member.startswith("_") or member in PROTOCOLS]
                names[label] = entry({*members, *getattr(value, "__dataclass_fields__", ())})
                names[f"{label}()"] = _arguments(value)
                for member, method in inspect.getmembers(value, inspect.isfunction):
                    if not member.startswith("_"):
                        names[f"{label}.{member}()"] = _arguments(method)
    return names


def _arguments(function):
    arguments = [argument for argument in inspect.signature(function).parameters.values() if argument.name != "self"]
    by_name = [argument.name for argument in arguments if argument.kind != argument.POSITIONAL_ONLY]
    by_place = [f"{at}: {one.name}" for at, one in enumerate(arguments) if one.kind <= one.POSITIONAL_OR_KEYWORD]
    named = [one for one in arguments if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    return entry(by_name + by_place, [one.name for one in named if one.default is one.empty])


def command_names():
    top = parser()
    (commands,) = (action for action in top._actions if isinstance(action, argparse._SubParsersAction))
    return {"matchserve": _flags(top)} | {f"matchserve {name}": _flags(one) for name, one in commands.choices.items()}


def _flags(command):
    offers, requires = [], []
    positionals = [action for action in command._actions if not action.option_strings]
    for action in command._actions:
        for name in action.option_strings or [f"argument {positionals.index(action)}"]:
            offers += [name, *(f"{name} {choice}" for choice in action.choices or ())]
            requires += [name] * (action.required and action.nargs != "*")
    return entry(offers, requires)


def triton_names(repository):
    """Of a repository that holds `sift`."""
    names = {}
    for model in "sift", "sift_extract", "sift_features", "sift_cached":
        config = text_format.Parse((repository / model / "config.pbtxt").read_text(), triton.ModelConfig())
        tensors = [
            f"{side} {tensor.name} {triton.DataType.Name(tensor.data_type)} {list(tensor.dims)}"
            for side in ("input", "output")
            for tensor in getattr(config, side)
        ]
        batch = ["a batch axis"] * bool(config.max_batch_size)
        names[f"Triton {config.name}"] = entry(tensors + batch, [one.name for one in config.input if not one.optional])
    return names


def public_names(repository):
    return python_names() | command_names() | triton_names(repository)
