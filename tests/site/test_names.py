import ast
from collections import Counter

from tests.support.programs import ROOT


def test_no_two_classes_share_a_name():
    files = [path for folder in ("api", "dashboard") for path in (ROOT / folder).rglob("*.py")]
    modules = [ast.parse(path.read_text()) for path in files if path.parent.name != "migrations"]
    names = Counter(node.name for module in modules for node in module.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
