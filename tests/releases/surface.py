"""Compares two public surfaces. A surface maps names to traits, and `a > b` names a part of `a`."""

import json
import math
import re
from pathlib import Path

LOWER_BOUNDS = ("minimum", "minLength", "minItems")
UPPER_BOUNDS = ("maximum", "maxLength", "maxItems")


def describe(installation):
    """Returns the installation's OpenAPI schema, and the rest of its surface."""
    described = json.loads(installation.python("-P", Path(__file__).with_name("describe.py")))
    return described["schema"], described["surface"]


def breaks(released, present):
    """Yields a sentence for each change that could break a program that was written against the release."""
    for name, traits in released.items():
        if name in present:
            yield from (f"{name} {change}." for change in changes(traits, present[name]))
        elif (parent := name.rpartition(" > ")[0]) in present or parent not in released:
            yield f"{name} is gone."
    for name, traits in present.items():
        if traits.get("required") and name not in released and name.rpartition(" > ")[0] in released:
            yield f"{name} is new and required."


def changes(old, new):
    for trait in sorted(old.keys() | new.keys()):
        before, now = old.get(trait), new.get(trait)
        if trait == "required":
            broken = now and not before
        elif trait in LOWER_BOUNDS:
            broken = new.get(trait, -math.inf) > old.get(trait, -math.inf)
        elif trait in UPPER_BOUNDS:
            broken = new.get(trait, math.inf) < old.get(trait, math.inf)
        elif trait == "choices":  # Without a list of choices, any value is allowed.
            broken = now is not None and (before is None or not set(before) <= set(now))
        elif trait in ("accepts", "values"):
            broken = now is not None and not set(before or ()) <= set(now)
        elif trait == "returns":
            broken = before and not set(now or ["anything"]) <= set(before)
        else:
            broken = trait in old and now != before
        if broken:
            yield f"changed its {trait} from {before} to {now}"


def of_schema(schema):
    """Turns an OpenAPI schema into a surface. The names of its components and of path parameters do not matter."""
    surface = {}
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            name = f"{method.upper()} {re.sub('{[^}]*}', 'ID', path)}"
            surface[name] = {}
            for parameter in operation.get("parameters", ()):
                if parameter["in"] != "path":
                    part = f"{name} > ?{parameter['name']}"
                    surface |= fields(schema, part, parameter["schema"], True, parameter.get("required", False))
            body = operation.get("requestBody", {})
            for media_type, content in body.get("content", {}).items():
                surface |= fields(schema, f"{name} > {media_type}", content["schema"], True, body.get("required"))
            for status, response in operation["responses"].items():
                surface[f"{name} > {status}"] = {}
                for media_type, content in response.get("content", {}).items():
                    surface |= fields(schema, f"{name} > {status} > {media_type}", content["schema"], False, True)
    return surface


def alternatives(schema, node):
    """Returns the plain schemas that a value may match, with references and unions resolved."""
    if "$ref" in node:
        return alternatives(schema, schema["components"]["schemas"][node["$ref"].rpartition("/")[2]])
    # drf-spectacular uses `allOf` only to put a description or `nullable` beside one reference.
    parts = node.get("oneOf") or node.get("anyOf") or node.get("allOf")
    found = [plain for part in parts for plain in alternatives(schema, part)] if parts else [node]
    return [*found, {"type": "null"}] if node.get("nullable") else found


def fields(schema, name, node, is_input, required):
    options = alternatives(schema, node)
    types = {option["type"] for option in options if "type" in option}
    types |= {"integer"} if "number" in types else set()
    values = [value for option in options for value in option.get("enum", ()) if value is not None]
    if is_input:
        traits = {"required": bool(required), "accepts": sorted(types), **({"choices": values} if values else {})}
        for option in (node, *options):
            traits |= {key: option[key] for key in (*LOWER_BOUNDS, *UPPER_BOUNDS, "default") if key in option}
    else:
        traits = {"returns": sorted(types), **({"values": values} if values else {})}
        traits |= {"presence": "always"} if required else {}
    surface = {name: traits}
    objects = [option for option in options if "properties" in option]
    for option in objects:
        prefix = name
        if len(objects) > 1:  # Events are told apart by their `type`.
            [tag] = alternatives(schema, option["properties"]["type"])[0]["enum"]
            surface[prefix := f"{name} > {tag}"] = {}
        for key, child in option["properties"].items():
            surface |= fields(schema, f"{prefix} > {key}", child, is_input, key in option.get("required", ()))
    for option in options:
        if "items" in option:
            surface |= fields(schema, f"{name} > []", option["items"], is_input, False)
    return surface
