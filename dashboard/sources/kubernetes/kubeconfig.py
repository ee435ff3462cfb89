"""Reads a kubeconfig, and picks the cluster and the user of one of its contexts."""

import base64
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import Struct
from yaml.composer import Composer
from yaml.constructor import SafeConstructor
from yaml.cyaml import CParser  # type: ignore[attr-defined]
from yaml.resolver import BaseResolver

from dashboard.sources.base import Refused
from dashboard.sources.connecting import split_address
from dashboard.wording import clipped, listed

LARGEST_FILE = 4 * 1024 * 1024
EMBED = "`kubectl config view --minify --flatten` prints a kubeconfig with its certificates inside."


class ConfigStruct(Struct, frozen=True, rename="kebab"):
    pass


class ClusterEntry(ConfigStruct, frozen=True):
    server: str = ""
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    extensions: tuple[dict[str, Any], ...] = ()


class PluginVariable(ConfigStruct, frozen=True):
    name: str
    value: str = ""


class ExecPlugin(ConfigStruct, frozen=True, rename="camel"):
    command: str
    api_version: str = "client.authentication.k8s.io/v1"
    args: tuple[str, ...] = ()
    env: tuple[PluginVariable, ...] = ()
    install_hint: str = ""
    interactive_mode: str = ""
    provide_cluster_info: bool = False


class UserEntry(ConfigStruct, frozen=True):
    token: str = ""
    token_file: str = msgspec.field(default="", name="tokenFile")
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    username: str = ""
    password: str = ""
    exec: ExecPlugin | None = None
    auth_provider: dict[str, Any] | None = None
    as_user: str = msgspec.field(default="", name="as")
    as_groups: tuple[str, ...] = ()


class ContextEntry(ConfigStruct, frozen=True):
    cluster: str = ""
    user: str = ""


class NamedEntry(ConfigStruct, frozen=True):
    name: str = ""
    cluster: ClusterEntry = ClusterEntry()
    user: UserEntry = UserEntry()
    context: ContextEntry = ContextEntry()


class Kubeconfig(ConfigStruct, frozen=True):
    clusters: tuple[NamedEntry, ...] = ()
    users: tuple[NamedEntry, ...] = ()
    contexts: tuple[NamedEntry, ...] = ()
    current_context: str = ""


@dataclass(frozen=True)
class KubeContext:
    """Says which cluster to reach, and as whom."""

    cluster: ClusterEntry = field(repr=False)
    user: UserEntry = field(repr=False)
    folder: Path | None  # Its paths are relative to this. A kubeconfig from a form has none, and may use no path.
    name: str = ""

    @property
    def address(self) -> str:
        server = self.cluster.server.strip()
        mistake = "The kubeconfig's server must look like https://kubernetes.example.com:6443"
        return split_address(server if "://" in server else f"https://{server}", mistake)[0]

    def path(self, name: str, setting: str) -> Path:
        if self.folder is None:
            raise Refused(f"A kubeconfig from a form may not name a file, as its {setting} does. {EMBED}")
        return self.folder / name

    def pem(self, embedded: str, file: str, setting: str) -> str:
        """Returns a certificate or key, which is either in the kubeconfig or in a file that it names."""
        if embedded or not file:
            try:
                return base64.b64decode("".join(embedded.split()), validate=True).decode("ascii", "ignore")
            except ValueError:
                raise Refused(f"The kubeconfig's {setting}-data is not base64. {EMBED}") from None
        return read_text(self.path(file, setting), f"The {setting}").encode("ascii", "ignore").decode()


class TextLoader(Composer, CParser, SafeConstructor, BaseResolver):
    """Keeps every scalar as text, so that a context named 007 stays so, and leaves out null values.

    Python's composer takes the place of libyaml's, which crashes on deep nesting.
    """

    def __init__(self, text: str) -> None:
        CParser.__init__(self, text)
        for part in (Composer, SafeConstructor, BaseResolver):
            part.__init__(self)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        # Repeated keys are dropped, or merges of merges would grow exponentially.
        pairs = {key.value: (key, value) for key, value in node.value}
        node.value = [(key, value) for key, value in pairs.values() if not value.tag.endswith(":null")]


TextLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("^(?:~|null|)$"), ["~", "n", ""])
TextLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("^<<$"), ["<"])


def read_text(path: Path, what: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except (OSError, ValueError) as error:
        raise Refused(f"{what} {path} cannot be read: {getattr(error, 'strerror', error)}.") from None
    if len(data) > LARGEST_FILE:
        raise Refused(f"{what} {path} is larger than {LARGEST_FILE >> 20} MiB.")
    return data.decode(json.detect_encoding(data), "replace")


def parse(text: str) -> Kubeconfig:
    """The messages quote nothing from the text, since any line of it may hold a secret."""
    try:
        documents = yaml.load_all(text.replace("\xa0", " "), TextLoader)  # type: ignore[arg-type]
        document = next(filter(None, documents), None)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Indent with spaces, not tabs." if re.search(r"^ *\t", text, re.MULTILINE) else ""
        raise Refused(f"The kubeconfig is not valid YAML at line {line}.{hint}") from None
    except (yaml.YAMLError, RecursionError, TypeError, ValueError, LookupError, AttributeError):
        raise Refused("The kubeconfig is not valid YAML.") from None
    if not (isinstance(document, dict) and document.get("clusters")):
        raise Refused(f"The kubeconfig lists no clusters. {EMBED}")
    try:
        return msgspec.convert(document, Kubeconfig, strict=False)
    except msgspec.ValidationError as error:
        raise Refused(f"The kubeconfig cannot be read: {error}.") from None


def choose(text: str, name: str, folder: Path | None) -> KubeContext:
    """Returns the named context or, given no name, the current or only one."""
    config = parse(text)
    name = name or config.current_context or (config.contexts[0].name if len(config.contexts) == 1 else "")
    context = entry(config.contexts, "context", name).context
    user = entry(config.users, "user", context.user).user if context.user else UserEntry()
    return KubeContext(entry(config.clusters, "cluster", context.cluster).cluster, user, folder, name)


def entry(entries: tuple[NamedEntry, ...], noun: str, name: str) -> NamedEntry:
    if found := next((each for each in entries if each.name == name), None):
        return found
    lack = f"has no {noun} named {clipped(name, 100)}" if name else f"does not say which {noun} to use"
    raise Refused(f"The kubeconfig {lack}. It has {listed([clipped(each.name, 100) for each in entries]) or 'none'}.")
