"""Writes reference.md from the option models. Run it from the top of the checkout:

python -m docs.reference
"""

import importlib
import json
import re
from pathlib import Path

from dsh_cli.config.builtins import BUILTIN_MODULES, BUILTIN_PLUGINS
from dsh_cli.config.entries import RawEntry
from dsh_cli.config.personas import PersonaFile

PATH = Path(__file__).with_name("reference.md")
OPENING = """# Reference of settings

`python -m docs.reference` makes this page from the option models. [Configuration](configuration.md) explains the files.
"""
LEGEND = """## Plugins

An entry marked *always* is loaded even by a whole composition that does not list it. One marked *optional* is loaded
once a file has its id or its name.
"""
KINDS = {"string": "text", "integer": "whole number", "boolean": "true or false", "array": "list", "object": "mapping"}


def kind(schema):
    if choices := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        return ", ".join(f"`{json.dumps(choice).strip(chr(34))}`" for choice in choices)
    if alternatives := [each for each in schema.get("anyOf", ()) if each.get("type") != "null"]:
        return ", or ".join(dict.fromkeys(map(kind, alternatives)))
    return "mapping" if "$ref" in schema else KINDS.get(schema.get("type"), schema.get("type", "any"))


def rows(schema, definitions, prefix="", shown=None):
    """The fields of a nested model are given once, under the first option that has it."""
    shown = set() if shown is None else shown
    for name, field in schema.get("properties", {}).items():
        default = field.get("default")
        is_blank = default in (None, "", [], {})
        value = "required" if name in schema.get("required", ()) else "" if is_blank else f"`{json.dumps(default)}`"
        yield f"| `{prefix}{name}` | {kind(field)} | {value} | {field['description']} |"
        nested = re.search(r'"#/\$defs/(\w+)"', json.dumps(field))
        if nested and nested[1] not in shown and "properties" in definitions[nested[1]]:
            shown.add(nested[1])
            step = {"array": "[].", "object": ".NAME."}.get(field.get("type"), ".")
            yield from rows(definitions[nested[1]], definitions, f"{prefix}{name}{step}", shown)


def table(model):
    schema = model.model_json_schema() if model else {}
    lines = [*rows(schema, schema.get("$defs", {}))]
    return ["| Option | Takes | Default | Meaning |", "|---|---|---|---|", *lines, ""] if lines else []


def page():
    lines = [OPENING, "## An entry\n", *table(RawEntry), "## A persona file\n", *table(PersonaFile), LEGEND]
    for name, module_name in BUILTIN_MODULES.items():
        module, entries = importlib.import_module(module_name), [each for each in BUILTIN_PLUGINS if each.name == name]
        marks = ["*optional*"] if entries[0].is_opt_in else ["*always*"] if entries[0].is_bundled else []
        lines.append(f"### {', '.join(entry.id for entry in entries)}\n")
        lines.append(f"{', '.join([f'`{name}`', *marks])}. {module.__doc__.splitlines()[0]}\n")
        lines += table(getattr(module, "Config", None))
    return "\n".join(lines)


if __name__ == "__main__":
    PATH.write_text(page(), encoding="utf-8")
