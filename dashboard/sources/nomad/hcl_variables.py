"""Merges `-var-file` and `-var` values into the one file that Nomad's parser takes, which may set a name only once."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence

from dashboard.sources.base import InvalidJob

# Strings, comments and heredocs are single tokens, so that the brackets and line ends in them do not count.
TOKEN = re.compile(
    r'"(?:[^"\\\n]|\\.)*+"?|(?P<comment>(?:#|//)[^\n]*|/\*[\s\S]*?(?:\*/|\Z))'
    r"|<<-?(?P<marker>\w+)\r?\n[\s\S]*?(?:^[ \t]*+(?P=marker)(?=\r?$)|\Z)|[\w-]+|[\s\S]",
    re.MULTILINE,
)
NAME = re.compile(r"[^\W\d][\w-]*")


def merged(files: Sequence[str], variables: Mapping[str, str]) -> str:
    """Returns a variable file in which, as in Nomad's command, a later value replaces an earlier one."""
    statements: dict[str, str] = {}
    for text in files:
        statements.update(statements_of(text.removeprefix("\ufeff")))
    for name, value in variables.items():
        # The variable's type is not known here, so a value is text unless it looks like a list or a map.
        statements[name] = assignment(name, value if value.startswith(("[", "{")) else literal(value))
    return "".join(f"{statement}\n" for statement in statements.values())


def assignment(name: str, expression: str) -> str:
    if not NAME.fullmatch(name):
        raise InvalidJob(f"{name[:100]!r} cannot be the name of a variable.")
    return f"{name} = {expression}"


def literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).replace("${", "$${").replace("%{", "%%{")


def statements_of(text: str) -> Iterator[tuple[str, str]]:
    """Yields each top-level statement with the name that it sets. Nomad reports any that is malformed."""
    if text.lstrip().startswith("{"):
        try:
            yield from ((name, assignment(name, literal(value))) for name, value in json.loads(text).items())
        except (ValueError, RecursionError) as error:
            raise InvalidJob(f"A variable file is not valid JSON: {error}.") from None
        return
    depth, tokens = 0, list[str]()
    for token in (match[0] for match in TOKEN.finditer(text) if not match["comment"]):
        depth += (token in "([{") - (token in ")]}")
        if token != "\n" or depth > 0:
            tokens += [token] if tokens or token.strip() else []
        elif tokens:
            yield tokens[0], "".join(tokens).rstrip()
            tokens = []
    if tokens:
        yield tokens[0], "".join(tokens).rstrip()
