"""Messages use the words of their readers, and not those of the source."""

import ast
import re
from pathlib import Path

import hpctune

SOURCE = Path(hpctune.__file__).parent
PRIVATE = re.compile(r"\b([Kk]nobs?|(un)?lent|[Ll]ends?|loans?|shims?|rosters?|maps?|arms?)\b")


def sentences(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    return [text for text in texts if isinstance(text, str) and " " in text]


def test_no_message_has_a_private_word():
    # The launchers' files list other programs' options.
    paths = [path for path in SOURCE.rglob("*.py") if path.parent.name != "launchers"]
    assert len(paths) > 100
    assert [(path.name, text) for path in paths for text in sentences(path) if PRIVATE.search(text)] == []
