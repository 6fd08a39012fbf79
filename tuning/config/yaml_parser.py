"""A YAML parser that leaves every scalar as a string, for the config schema to convert.

YAML's implicit typing would read `6e-5` as a string, a class named `no` as false, and `010` as 8.
"""

from typing import Any, ClassVar

import yaml

from ...trainers.core.errors import InputError

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 1_000_000, 100_000, 20

_MERGE_TAG, _NULL_TAG = "tag:yaml.org,2002:merge", "tag:yaml.org,2002:null"
_PASTE_ARTIFACTS = {
    "\t": "a tab, but YAML requires spaces",
    "\xa0": "a no-break space, but YAML requires ASCII spaces",
    "```": "a Markdown code fence",
}


class _StringLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        character: [(tag, pattern) for tag, pattern in resolvers if tag in (_MERGE_TAG, _NULL_TAG)]
        for character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def parse_yaml(text: str | bytes, source_name: str) -> Any:
    """Parse `text` within the size limits. Error messages start with `source_name`."""
    if len(text) > MAX_BYTES:
        raise InputError(f"{source_name}: a config may have at most {MAX_BYTES:,} bytes")
    try:
        loader = _StringLoader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _validate_nodes(root, source_name)
        return loader.construct_document(root)
    except RecursionError as error:
        raise InputError(f"{source_name}: nested deeper than {MAX_DEPTH} levels") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = _find_paste_artifact(error.problem_mark)
        raise InputError(f"{source_name}{line}: {error.problem}{hint}") from error
    except yaml.YAMLError as error:
        raise InputError(f"{source_name}: not UTF-8 or UTF-16 text ({error})") from error


def _find_paste_artifact(mark: Any) -> str:
    """Describe the first copy-and-paste artifact in the text of `mark`, if any."""
    hints = (
        f"; line {line_number} has {description}"
        for line_number, line in enumerate(((mark and mark.buffer) or "").splitlines(), 1)
        for artifact, description in _PASTE_ARTIFACTS.items()
        if artifact in line
    )
    return next(hints, "")


def _validate_nodes(root: yaml.Node, source_name: str) -> None:
    """Reject duplicate keys, and aliases that expand beyond `MAX_VALUES` or `MAX_DEPTH`."""
    pending = [(root, 0)]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise InputError(f"{source_name}: nested deeper than {MAX_DEPTH} levels")
        if isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            used_keys = set()
            for key, child in node.value:
                location = f"{source_name}, line {key.start_mark.line + 1}"
                if not isinstance(key, yaml.ScalarNode) or key.tag == _NULL_TAG:
                    raise InputError(f"{location}: a key must be a string")
                if key.value in used_keys:
                    raise InputError(f"{location}: duplicate key '{key.value}'")
                used_keys.add(key.value)
                pending.append((child, depth + 1))
    raise InputError(f"{source_name}: a config may contain at most {MAX_VALUES:,} values")
