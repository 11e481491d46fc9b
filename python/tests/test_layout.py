"""The package's structure, as its source shows it."""

import ast
import graphlib
from pathlib import Path

import ckpt

PACKAGE = Path(ckpt.__file__).parent
TREES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts): ast.parse(file.read_text())
    for file in PACKAGE.rglob("*.py")
}
# Each imports only itself and those before it.
TOP_LEVEL = [
    *(
        "_errors",
        "_peers",
        "_types",
        "_arrays",
        "_engine",
        "_state",
        "_rehearsal",
        "_schedule",
        "_steps",
        "_saver",
        "_reader",
    ),
    *("_store", "_operate", "dcp", "lightning", "transformers", "accelerate", "ps", "__init__"),
]


def imports_of(module):
    """Yields the package's own modules, also those imported within a function or for types only."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            assert ast.unparse(node).split()[1].split(".")[0] != "ckpt", f"{module} must import relatively"
        elif isinstance(node, ast.ImportFrom):
            source = module.split(".")[: -node.level] + ([node.module] if node.module else [])
            for alias in node.names:
                options = (
                    ".".join(source + last)
                    for last in ([alias.name], [alias.name, "__init__"], [], ["__init__"])
                )
                yield next(name for name in options if name in TREES)


def test_imports_point_one_way():
    assert {module.split(".")[0] for module in TREES} == set(TOP_LEVEL) and len(
        list(PACKAGE.glob("*.py"))
    ) <= 16
    graph = {module: set(imports_of(module)) for module in TREES}
    graphlib.TopologicalSorter(graph).prepare()  # raises for a circle
    place = {module: TOP_LEVEL.index(module.split(".")[0]) for module in TREES}
    assert [(user, used) for user in graph for used in graph[user] if place[used] > place[user]] == []


def private_members(tree):
    """Returns those that the module's classes have, and those that it uses on other objects."""
    own, foreign = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__"):
            (own if ast.unparse(node.value) in ("self", "cls") else foreign).add(node.attr)
        elif isinstance(node, ast.ClassDef):
            own.update(item.name for item in node.body if isinstance(item, ast.FunctionDef))
    return own, foreign


def test_no_module_uses_the_private_members_of_anothers_classes():
    members = {module: private_members(tree) for module, tree in TREES.items()}
    ours = set().union(*(own for own, _ in members.values())) - {"_indices"}  # also a tensor's
    assert [
        (module, name) for module, (own, foreign) in members.items() for name in foreign & ours - own
    ] == []
