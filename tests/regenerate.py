"""Rewrites every file that derives from the declarations: python -m tests.regenerate"""

from tests.support import ROOT
from tests.test_public_api import public_lines
from ts_wire import schema
from ts_wire.schema.render.json_schema import json_schema
from ts_wire.schema.render.listing import markdown

DERIVED = {
    f"schemas/{schema.REVISIONS[-1]}.json": lambda: schema.current().dumps(),
    "schemas/inspect.schema.json": lambda: json_schema(schema.current()),
    "docs/messages.md": lambda: markdown(schema.current()),
    "tests/public_api.txt": lambda: "".join(f"{line}\n" for line in public_lines()),
}


def stale(root=ROOT):
    """Return the right text of each derived file that has another, by path."""
    texts = {path: derive() for path, derive in DERIVED.items()}
    return {
        path: text
        for path, text in texts.items()
        if not (root / path).exists() or (root / path).read_text("utf-8") != text
    }


def regenerate(root=ROOT):
    for path, text in stale(root).items():
        (root / path).write_text(text, "utf-8", newline="\n")
        print(f"wrote {path}")


if __name__ == "__main__":
    regenerate()
