"""The floors, and the walls between rooms."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import fe_slicing as fs

PACKAGE = Path(fs.__file__).parent
FLOORS = [  # Within a floor, a room may import those before it.
    ["errors", "_containers", "nest", "_files"],
    ["kernels", "config", "backend", "wrappers", "sources", "geometry"],
    ["merge", "batching", "plot", "probing"],
    ["slicer"],
    ["engine"],
    ["store", "streams", "layers", "network", "testing"],
    ["estimator"],
]
ROOMS = [room for floor in FLOORS for room in floor]
# The one exception, for which docs/architecture.md gives the reason.
UPWARD = {("fe_slicing.engine._sliced", f"fe_slicing.{room}") for room in ("store", "streams")}
# Members of torch, Keras, xarray and fsspec that happen to share a name with one of ours.
FOREIGN = {
    "layers": {"_buffers", "_functional", "_ops"},
    "backend": {"_buffers", "_value"},
    "sources": {"_data", "_join"},
    "store": {"_data"},
    "wrappers": {"_data"},
}
HOOKS = {"_slice_batch", "_unslice_batch", "_plan", "_merger"}
FRAMEWORKS = {"torch", "tensorflow", "keras", "jax", "scipy"}


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


TREES = {module_of(path): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}


def room_of(module):
    return f"{module}.".split(".")[1]


def imports(tree):
    """Every module that it names: inside functions, for type checking, and in strings too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in TREES else node.module for name in names)
        elif isinstance(node, ast.Constant) and node.value in TREES.keys() - {"fe_slicing"}:
            yield node.value


def test_every_room_has_a_floor():
    assert set(map(room_of, TREES)) == {"", *ROOMS}


def test_imports_run_down_the_floors():
    pairs = {(module, other) for module, tree in TREES.items() for other in imports(tree) if room_of(module)}
    importers = {module for module, other in pairs if other.split(".")[0] in FRAMEWORKS}
    readers = ("fe_slicing.layers._torch.", "fe_slicing.layers._keras.")
    assert {room_of(module) for module in importers if not module.startswith(readers)} == {"backend"}
    height = {room: number for number, room in enumerate([*ROOMS, ""])}
    assert {(a, b) for a, b in pairs if b in TREES and height[room_of(b)] > height[room_of(a)]} == UPWARD


def test_no_file_is_in_an_import_circle():
    graph = {module: {other for other in imports(tree) if other in TREES} - {module} for module, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def is_private(name):
    return isinstance(name, str) and re.fullmatch(r"_[a-zA-Z]\w*", name) is not None


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
            yield node.attr


def is_self(node):
    return isinstance(node, ast.Name) and node.id == "self"


def used(tree):
    """The members that it names: after a dot, as a keyword, in an import, or as a string."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names if f"{node.module}.{alias.name}" not in TREES)
        for field in ("attr", "arg") if isinstance(node, ast.Attribute | ast.keyword) else ("value",):
            yield getattr(node, field, None)


def trespasses(trees):
    """Each use of a private member that only other rooms define, and each override of another room's."""
    owned, classes = {}, {}
    for module, tree in trees.items():
        owned.setdefault(room_of(module), set()).update(filter(is_private, [*defined(tree), module.split(".")[-1]]))
        classes.update({node.name: (module, node) for node in ast.walk(tree) if isinstance(node, ast.ClassDef)})

    def ancestors(node):
        for base in (classes.get(ast.unparse(base).split(".")[-1]) for base in node.bases):
            if base and base[1] is not node:
                yield from (base, *ancestors(base[1]))

    for module, tree in trees.items():
        others = set().union(*owned.values()) - owned[room_of(module)]
        found = set(filter(is_private, used(tree))) & others
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
            for home, base in ancestors(node):
                if room_of(home) != room_of(module):
                    found |= set(filter(is_private, {*defined(node), *used(node)})) & set(defined(base))
        yield from (f"{module}: {name}" for name in sorted(found - HOOKS - FOREIGN.get(room_of(module), set())))


def test_no_room_reaches_for_the_private_members_of_another():
    assert list(trespasses(TREES)) == []


@pytest.mark.parametrize(
    "code",
    [
        "thing._secret()",
        "getattr(thing, '_secret')",
        "replace(thing, _secret=1)",
        "from fe_slicing.a import _secret",
        "class Own(Thing):\n def _secret(self): ...",
    ],
)
def test_a_trespass_would_be_seen(code):
    trees = {"fe_slicing.a": ast.parse("class Thing:\n def _secret(self): ..."), "fe_slicing.b": ast.parse(code)}
    assert list(trespasses(trees)) == ["fe_slicing.b: _secret"]


def test_the_mergers_of_objects_use_only_what_a_plugin_can():
    """They share a room with the engine's own mergers, so the rule above does not cover them."""
    trees = {module: tree for module, tree in TREES.items() if module.startswith("fe_slicing.merge.objects")}
    allowed = {*fs.__all__, *fs.backend.__all__, "nest", "warn"}
    for tree in trees.values():
        assert set(filter(is_private, used(tree))) <= {*defined(tree), "_replace", "_fields"}
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module in TREES.keys() - trees.keys():
                assert {alias.name for alias in node.names} <= allowed
    assert len(trees) > 3


@pytest.mark.parametrize("name", fs.__all__)
def test_every_public_name_has_an_example(name):
    assert ">>>" in getattr(fs, name).__doc__
