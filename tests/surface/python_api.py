"""Prints the public names of the Python package, and their parameters. It imports nothing of it."""

import sys

import griffe

PUBLIC_MODULES = ("weftlink", "weftlink.torch")


def show(path: str, item: griffe.Object | griffe.Alias) -> None:
    target = item.final_target if isinstance(item, griffe.Alias) else item
    if isinstance(target, griffe.Function):
        print(path + target.signature().removeprefix(target.name))
    elif isinstance(target, griffe.Class):
        print(f"class {path}({', '.join(map(str, target.bases))})")
    else:
        print(path)
    if target.is_module or target.is_class:
        for name, member in sorted(item.members.items()):
            if member.is_public and member.path not in PUBLIC_MODULES:
                show(f"{path}.{name}", member)


if __name__ == "__main__":
    package = griffe.load("weftlink", search_paths=[sys.argv[1]], allow_inspection=False).modules_collection
    for module in PUBLIC_MODULES:
        show(module, package[module])
