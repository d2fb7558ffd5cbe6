"""Record which request keys each vLLM release reads. Usage: python -m scripts.request_keys VERSION...

It adds the releases to vllm_kiln/devices/request-keys.json. Their source is read as text, and never run.
"""

import ast
import json
import os
import sys
import tempfile
from pathlib import Path

from packaging.version import Version

from vllm_kiln._util.progress import Progress
from vllm_kiln.patching.releases import Releases
from vllm_kiln.site.site import open_site

TABLE = Path(__file__).parents[1] / "vllm_kiln/devices/request-keys.json"
REQUEST_CLASSES = {"/v1/chat/completions": "ChatCompletionRequest", "/v1/completions": "CompletionRequest"}


def fields_of(name: str, classes: dict[str, ast.ClassDef]) -> set[str]:
    definition = classes[name]
    annotated = [ast.unparse(node.target) for node in definition.body if isinstance(node, ast.AnnAssign)]
    fields = {field for field in annotated if not field.startswith("_") and field != "field_names"}
    for base in map(ast.unparse, definition.bases):
        if base in classes:
            fields |= fields_of(base, classes)
        elif base not in ("BaseModel", "ABC"):
            sys.exit(f"error: {name} inherits from {base}, which was not found.")
    return fields


def classes_of(version: str) -> dict[str, ast.ClassDef]:
    with tempfile.TemporaryDirectory() as cache:
        site = open_site({**os.environ, "KILN_CACHE_DIR": cache}, Progress(None))
        package = Releases(site).published("vllm", version).folder
        modules = [ast.parse(file.read_bytes()) for file in package.glob("entrypoints/**/*protocol.py")]
    return {node.name: node for module in modules for node in module.body if isinstance(node, ast.ClassDef)}


def main() -> None:
    table = json.loads(TABLE.read_text(encoding="utf-8"))
    for version in sys.argv[1:]:
        classes = classes_of(version)
        for route, name in REQUEST_CLASSES.items():
            spans = table["routes"].setdefault(route, {})
            for key in fields_of(name, classes):
                seen = sorted([*spans.get(key, "").split(), version], key=Version)
                spans[key] = f"{seen[0]} {seen[-1]}"
        table["releases"] = sorted({*table["releases"], version}, key=Version)
        TABLE.write_text(json.dumps(table, indent=1, sort_keys=True) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
