"""Writes reference.md from the manifest's schema and the comments of conf/config.yaml."""

import re
from pathlib import Path

from infersweep.backend import installed_backends
from infersweep.bench.scopes import SCOPES
from infersweep.compose.manifests import CONF, GROUPS, choices
from infersweep.manifest import Manifest

PAGE = Path(__file__).with_suffix(".md")
HEAD = """# Manifest reference

Every key, with what it takes. `infersweep --help` prints the same. This page is generated:
`python docs/reference.py`.
"""
NOUNS = {"string": "text", "array": "list", "object": "mapping", "boolean": "`true`, `false`"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤"}


def schemas(model, prefix=""):
    whole = model.model_json_schema()

    def walk(schema, key):
        schema = whole["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
        yield key.rstrip("."), schema
        for name, part in schema.get("properties", {}).items():
            yield from walk(part, f"{key}{name}.")

    return dict(walk(whole, prefix))


def takes(schema):
    if "anyOf" in schema:
        kinds = (takes(one) for one in schema["anyOf"] if one.get("type") != "null")
        return " or ".join(dict.fromkeys(kinds))
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    bounds = [f"{sign} {schema[key]:,}" for key, sign in BOUNDS.items() if key in schema]
    noun = "path" if schema.get("format") == "path" else NOUNS.get(schema["type"], schema["type"])
    return f"{noun} {', '.join(bounds)}".strip()


def commented():
    """The key, default and comment of each line."""
    parents = []
    for line in (CONF / "config.yaml").read_text().partition("\nhydra:")[0].splitlines():
        if found := re.fullmatch(r"( *)(- )?(\w+): *(\S*) *(?:# (.*))?", line):
            indent, is_group, name, default, comment = found.groups()
            parents[0 if is_group else len(indent) // 2 :] = [name]
            if default:
                yield ".".join(parents), default, comment, bool(is_group)


def page():
    known, groups, keys = schemas(Manifest), [], []
    for key, default, comment, is_group in commented():
        default = "" if default == "null" else f"`{default}`"
        if is_group:
            assert key in GROUPS
            own = ", ".join(f"`{c}`" for c in choices(key)) if key != "backend" else "see Backends"
            groups.append(
                (key, own.replace("Backends", "[Backends](backends.md)"), default, comment)
            )
        elif key == "measure.scope":
            keys.append((key, takes({"enum": SCOPES}), default, comment))
        else:
            schema = {"type": "string"} if key.startswith("reference.") else known[key]
            keys.append((key, takes(schema), default, comment))
    for name, backend in installed_backends().items():
        for key, schema in schemas(backend.options, "backend.").items():
            if "." in key and backend.__module__.startswith("infersweep_"):
                keys.append((key, takes(schema), "", f"for `{name}`: {schema['description']}"))
    order = list(dict.fromkeys(key.partition(".")[0] for key, *_ in keys))
    keys.sort(key=lambda row: order.index(row[0].partition(".")[0]))
    return HEAD + table("Group", groups) + table("Key", keys)


def table(title, rows):
    lines = [f"| `{key}` | {' | '.join(cells)} |" for key, *cells in rows]
    return "\n".join(["", f"| {title} | Takes | Default | |", "|---|---|---|---|", *lines, ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
