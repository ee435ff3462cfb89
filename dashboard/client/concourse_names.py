"""Names Concourse's pipelines and jobs as `fly` writes them."""

import json
import re
from collections.abc import Iterator, Mapping

ONE_OFF = "one-off"
SEPARATOR = re.compile(r"[,:/ ]")
# This matches text that YAML 1.1 reads as something other than that same string: null, a boolean, a number, or syntax.
NOT_PLAIN = re.compile(
    r"""
    | ~ | null | Null | NULL | - | \? | ---
    | y | Y | yes | Yes | YES | n | N | no | No | NO | true | True | TRUE | false | False | FALSE
    | on | On | ON | off | Off | OFF
    | [-+]?\.(inf|Inf|INF) | \.(nan|NaN|NAN)
    | [-+]?0([xX][0-9a-fA-F_]+|[oO][0-7_]+|[bB][01_]+)
    | [-+]?(\.[0-9][0-9_]*|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]+)?
    | [\[\]{}\#&*!|>'"%@`\t].* | .*[\r\n].* | .*\t
    """,
    re.VERBOSE | re.DOTALL,
)


def job_name(pipeline: str, instance_vars: Mapping[str, object], job: str) -> str:
    """Returns a name such as `shop/unit`, or `preview/branch:"feature/cart",pr:12/unit` for an instance."""
    return f"{pipeline_name(pipeline, instance_vars)}/{job}" if job else ONE_OFF


def pipeline_name(pipeline: str, instance_vars: Mapping[str, object]) -> str:
    pairs = sorted(flattened(instance_vars, ""))
    return f"{pipeline}/{','.join(f'{key}:{value}' for key, value in pairs)}" if pairs else pipeline


def flattened(variables: Mapping[str, object], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in variables.items():
        path = prefix + (as_json(key) if SEPARATOR.search(key) or "." in key else key)
        if isinstance(value, Mapping):
            yield from flattened(value, path + ".")
        elif isinstance(value, str) and not SEPARATOR.search(value) and not NOT_PLAIN.fullmatch(value):
            yield path, value
        else:
            yield path, as_json(value)


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
