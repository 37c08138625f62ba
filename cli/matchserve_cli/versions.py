"""List a model's versions, choose the default one, or remove one."""

import argparse

from matchserve_cli.common import add_repository_option, version_number
from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.repository import VERSION_MARK, stored_versions, with_version
from matchserve_runtime.store.stored import default_version, read_description, stored_folders


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the model")
    add_repository_option(parser)
    parser.add_argument(
        "--default", type=version_number, metavar="N", help="answer callers who name no version with this one"
    )
    parser.add_argument("--remove", type=version_number, metavar="N", help="delete this version")


def run(options: argparse.Namespace) -> None:
    from matchserve_builder.triton import versions

    repository, name = options.repository, options.name
    if name not in (names := [one for one in stored_folders(repository) if VERSION_MARK not in one]):
        raise BadInput(f"{repository} has no model {name!r} (it has {', '.join(names) or 'none'}); name one of those")
    for change, version in (versions.set_default, options.default), (versions.remove, options.remove):
        if version and (backup := change(repository, name, version)):
            print(f"Backup: {backup} holds the replaced files that were added or changed")
    folders, default = stored_folders(repository), default_version(repository, name)
    numbered = {number: folders[with_version(name, number)] for number in stored_versions(repository, name)}
    for number, folder in (numbered or {int(folders[name].name): folders[name]}).items():
        built = read_description(folder)
        mark = " (default)" * (default in (number, None))
        print(f"{number}{mark}: {built.computed_by}, from `matchserve {' '.join(built.command)}`")
