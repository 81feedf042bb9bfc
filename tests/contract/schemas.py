"""Flattens a type or a JSON value into one entry for each key, with no Python class or attribute name."""

import json

import msgspec
from msgspec import inspect


def list_key_paths(value, path="$"):
    if isinstance(value, dict):
        return {path}.union(*(list_key_paths(item, f"{path}.{key}") for key, item in value.items()))
    if isinstance(value, list):
        return {path}.union(*(list_key_paths(item, f"{path}[]") for item in value))
    return {path}


def list_schema_entries(python_type):
    """Return `PATH: TYPE` for each accepted type or literal, and `PATH = DEFAULT` for each default that is omitted."""
    entries = set()
    for path, node, field, is_omitted in _walk(inspect.type_info(python_type)):
        if is_omitted:
            default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
            if not isinstance(default, msgspec.Struct):
                entries.add(f"{path} = {msgspec.json.encode(default).decode()}")
        entries.update(f"{path}: {name}" for name in _list_type_names(node))
    return entries


def list_required_keys(python_type):
    return {path for path, _, field, _ in _walk(inspect.type_info(python_type)) if field and field.required}


def list_object_paths(python_type):
    return {path for path, node, _, _ in _walk(inspect.type_info(python_type)) if isinstance(node, inspect.StructType)}


def _list_type_names(node):
    match node:
        case inspect.LiteralType():
            return map(json.dumps, node.values)
        case inspect.EnumType():
            return (json.dumps(member.value) for member in node.cls)
        case inspect.UnionType():
            return ()
        case inspect.StructType():
            return ["array" if node.array_like else "object"]
        case inspect.DictType():
            return ["object"]
        case inspect.CollectionType():
            return ["array"]
    return [type(node).__name__.removesuffix("Type").lower()]


def _walk(node, path="$", field=None, is_omitted=False):
    if isinstance(node, inspect.Metadata):
        node = node.type
    if isinstance(node, inspect.StructType) and node.tag is not None:
        path += f"<{node.tag_field}={node.tag}>"
    yield path, node, field, is_omitted
    match node:
        case inspect.UnionType():
            for member in node.types:
                yield from _walk(member, path)
        case inspect.CollectionType():
            yield from _walk(node.item_type, f"{path}[]")
        case inspect.DictType():
            yield from _walk(node.key_type, f"{path}{{key}}")
            yield from _walk(node.value_type, f"{path}{{}}")
        case inspect.StructType():
            omits_defaults = node.cls.__struct_config__.omit_defaults
            for child in node.fields:
                yield from _walk(
                    child.type, f"{path}.{child.encode_name}", child, omits_defaults and not child.required
                )
