"""MkDocs hooks that add the repository's top-level files and the command reference to the site."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

from bagshift.cli.app import COMMANDS, load_command

ROOT = Path(__file__).parents[1]
EXTERNAL_FILES = ["README.md", "CHANGELOG.md", "LICENSE", "examples/tcga_brca_bags.py"]


def on_files(files: Files, config: Any) -> Files:
    """Add the files outside docs/. MkDocs makes README.md the home page."""
    for name in EXTERNAL_FILES:
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Flatten links between docs/ and the repository's root, and append the command reference."""
    markdown = re.sub(r"\]\((docs|\.\.)/", "](", markdown)
    if page.file.src_uri == "commands.md":
        return "\n\n".join([markdown, *render_commands()])
    return markdown


def render_commands() -> Iterator[str]:
    """Yield Markdown blocks: each visible command's usage, and a table for each option group."""
    for name in (name for name, (_, summary) in COMMANDS.items() if summary):
        command = load_command(name)
        context = command.context_class(command, info_name=f"bagshift {name}")
        yield f"## bagshift {name}"
        yield escape_text(command.help)
        yield f"```text\n{command.get_usage(context).removeprefix('Usage: ')}\n```"
        for title, records in command.get_help_sections(context).items():
            rows = [
                f"| `{flags}` | {escape_text(text)} |"
                for flags, text in records
                if flags != "--help"
            ]
            if rows:
                yield "\n".join([f"| {title} | Description |", "|---|---|", *rows])


def escape_text(text: str) -> str:
    """Return `text` on one line, with the characters of HTML tags and table cells escaped."""
    return " ".join(text.split()).replace("<", "&lt;").replace("|", r"\|")
