"""The floors, and the recorded public interface."""

import ast
import inspect
import re
import sys
from pathlib import Path

import pytest

import fe_slicing as fs

PACKAGE = Path(fs.__file__).parent
FLOORS = [
    {"errors", "nest", "_files", "_containers"},
    {"kernels"},
    {"backend", "config"},
    {"geometry"},
    {"merge", "batching", "plot"},
    {"slicer"},
    {"engine"},
    {"network", "store", "testing"},
    {"estimator"},
]
FLOOR_OF = {room: floor for floor, rooms in enumerate(FLOORS) for room in rooms}
FRAMEWORKS = {"torch", "tensorflow", "keras", "jax", "scipy"}
RECORD = Path(__file__).parent / "data" / "public_interface.txt"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("room", sorted(FLOOR_OF))
def test_imports_run_down_the_floors(room):
    files = [*(PACKAGE / room).rglob("*.py"), *PACKAGE.glob(f"{room}.py")]
    assert files
    for path in files:
        for package, other, *_ in (f"{name}.".split(".") for name in imports(path)):
            assert package not in FRAMEWORKS or room == "backend", f"{path} imports {package}"
            if package == "fe_slicing" and other != room:
                assert FLOOR_OF[other] < FLOOR_OF[room] or FLOOR_OF[other] == 0 or other == "store", (
                    f"{path} imports {other}"
                )


def test_every_room_has_a_floor():
    rooms = {path.stem for path in PACKAGE.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()}
    assert rooms - {"__init__"} == set(FLOOR_OF)


def signature(fn):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(fn).parameters.values() if p.name[0] != "_"]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters)))


def public_interface():
    hooks = {"_slice_batch", "_unslice_batch", "_plan", "_merger", "__call__"}
    seen = set()
    for name in fs.__all__:
        item = getattr(fs, name)
        is_error = isinstance(item, type) and issubclass(item, Exception)
        yield name if is_error else f"{name}{signature(item.__init__ if isinstance(item, type) else item)}"
        for owner in item.__mro__ if isinstance(item, type) else ():
            if owner.__module__.startswith("fe_slicing") and owner not in seen:
                seen.add(owner)
                for member, value in sorted(vars(owner).items()):
                    if not (member.startswith("_") or member.endswith("__")) or (
                        member in hooks and (owner is fs.Slicer or member == "__call__")
                    ):
                        yield f"{name}.{member}{signature(value) if inspect.isfunction(value) else ''}"


def test_the_public_interface_is_the_recorded_one():
    """Adding to it is fine: record it by running this file. Changing or removing a line breaks users."""
    assert sorted(set(public_interface())) == RECORD.read_text().splitlines()


@pytest.mark.parametrize("name", fs.__all__)
def test_every_public_name_has_an_example(name):
    assert ">>>" in getattr(fs, name).__doc__


if __name__ == "__main__":
    sys.exit(not RECORD.write_text("\n".join(sorted(set(public_interface()))) + "\n"))
