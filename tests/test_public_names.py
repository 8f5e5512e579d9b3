"""Public names and signatures are a promise, so a change to them must show in a diff.

After a deliberate change: python tests/test_public_names.py > tests/public_names.txt
"""

import inspect
import re
import runpy
from pathlib import Path
from types import ModuleType

import sharded as sh

ROOT = Path(__file__).parents[1]


def parameters(function):
    """Without annotations, and without the addresses in the text of default values."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return re.sub(r" at 0x\w+", "", str(signature.replace(parameters=bare, return_annotation=signature.empty)))


def describe(name, value):
    if isinstance(value, ModuleType):
        for member in sorted(value.__all__):
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value) and value.__module__.startswith("sharded"):
        yield name + parameters(value.__init__) if inspect.isfunction(value.__init__) else name
        inherited = {member for base in value.__mro__ if base.__module__ == "builtins" for member in dir(base)}
        for member in sorted({*dir(value), *getattr(value, "__dataclass_fields__", ())} - inherited):
            if not member.startswith("_"):
                yield from describe(f"{name}.{member}", getattr(value, member, None))
    else:
        yield name + parameters(value) if inspect.isfunction(value) else name


def test_public_names_are_those_listed():
    listed = (ROOT / "tests/public_names.txt").read_text().splitlines()
    assert list(describe("sh", sh)) == listed, __doc__


def test_no_internal_module_shows():
    modules = {name for name in dir(sh) if isinstance(getattr(sh, name), ModuleType)}
    assert {"random", "reduce_ops"} <= modules <= set(sh._SUBMODULES)


def test_the_table_of_functions_is_current():
    script = runpy.run_path(str(ROOT / "docs/list_functions.py"))
    assert script["page"]() == (ROOT / "docs/functions.md").read_text(), script["__doc__"]


if __name__ == "__main__":
    print(*describe("sh", sh), sep="\n")
