"""Writes api.md, next to this file, from the docstrings.

usage: python docs/api.py
"""

import ast
import enum
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import jaxrobust

_RUNS = [
    "training.train",
    "evaluating.evaluate",
    "certifying.certify",
    "attacking.attack",
    "corrupting.evaluate",
    "surrogates.train",
    "studies.plan",
    "demo.demo",
    "reporting.report",
]
_ATTACK_COMPONENTS = [name for name in jaxrobust.attacks.__all__ if name not in jaxrobust.__all__]
SECTIONS = {
    "The package": [f"jaxrobust.{name}" for name in jaxrobust.__all__],
    "Data and configs": [
        "jaxrobust.data.load_dataset",
        "jaxrobust.data.Preprocessing",
        "jaxrobust.configs.get_config",
        "jaxrobust.configs.list_config_names",
    ],
    "Runs": [f"jaxrobust.experiments.{name}" for name in _RUNS],
    "Attack components": [f"jaxrobust.attacks.{name}" for name in _ATTACK_COMPONENTS],
    "Pure functions": ["jaxrobust.sampling.vote_counts"]
    + [f"jaxrobust.transforms.{name}" for name in jaxrobust.transforms.__all__],
}


def render_reference() -> str:
    paragraphs = ["# API reference", "`python docs/api.py` writes this page from the docstrings."]
    for title, names in SECTIONS.items():
        paragraphs.append(f"## {title}")
        for name in names:
            value = pkgutil.resolve_name(name)
            if inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value)):
                (node,) = ast.parse(textwrap.dedent(inspect.getsource(value))).body
                paragraphs += [f"### `{name}`", f"```text\n{_format_outline(node, value)}\n```"]
    return "\n\n".join(paragraphs) + "\n"


def _format_outline(node: ast.stmt, value: object = None) -> str:
    """Returns the signature or the fields, the docstring, and a class's documented methods."""
    method_outlines = []
    if isinstance(node, ast.ClassDef):
        arguments = _format_constructor_arguments(value)
        methods = [x for x in node.body if isinstance(x, ast.FunctionDef) and ast.get_docstring(x)]
        method_outlines = [
            _format_outline(x) for x in methods if x.name[0] != "_" or x.name == "__call__"
        ]
    else:
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        arguments = ast.unparse(node.args)
    is_property = "property" in map(ast.unparse, node.decorator_list)
    call = "" if is_property else f"({arguments.removeprefix('self').removeprefix(', ')})"
    head = textwrap.fill(node.name + call, 96, subsequent_indent=" " * 8)
    body = "\n\n".join(filter(None, [ast.get_docstring(node), *method_outlines]))
    return f"{head}\n{textwrap.indent(body, '    ')}".rstrip()


def _format_constructor_arguments(cls: type) -> str:
    """Returns the parameters of `cls`, inherited fields included, or an enumeration's values."""
    if issubclass(cls, enum.Enum):
        return " | ".join(repr(item.value) for item in cls)
    parameters = inspect.signature(cls).parameters.values()
    signature = inspect.Signature([x.replace(annotation=x.empty) for x in parameters])
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(signature))[1:-1].replace(
        "<factory>", "..."
    )


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render_reference(), "utf-8")
