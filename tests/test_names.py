import ast
from collections import defaultdict
from pathlib import Path

import hpctune


def test_no_class_name_is_used_twice():
    root, places = Path(hpctune.__file__).parent, defaultdict(list)
    for path in root.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(str(path.relative_to(root)))
    assert "NodeRecord" in places
    assert {name: files for name, files in places.items() if len(files) > 1} == {}
