"""Make a report's file links work inside MLflow's artifact viewer.

The viewer shows a page in a sandboxed frame, which can neither fetch nor download a file. So the
uploaded copy of the report holds the small files itself, and a script that displays them.
"""

import base64
import json
from collections.abc import Mapping
from pathlib import Path

TEXT_SUFFIXES = (".csv", ".tex", ".json", ".geojson")
IMAGE_TYPES = {".svg": "image/svg+xml", ".png": "image/png", ".jpg": "image/jpeg"}
MAX_EMBEDDED_BYTES = 2 * 2**20
SCRIPT = Path(__file__).with_suffix(".js")


def embed_files(page: str, files: Mapping[str, Path]) -> str:
    """Return the HTML `page` with those `files`, by relative path, that a browser can display.

    The smallest are embedded first, up to `MAX_EMBEDDED_BYTES` in all.
    """
    sizes = {
        name: path.stat().st_size
        for name, path in files.items()
        if path.suffix in (*TEXT_SUFFIXES, *IMAGE_TYPES)
    }
    contents, total_bytes = {}, 0
    for name in sorted(sizes, key=lambda name: (sizes[name], name)):
        total_bytes += sizes[name]
        if total_bytes > MAX_EMBEDDED_BYTES:
            break
        content = files[name].read_bytes()
        if image_type := IMAGE_TYPES.get(files[name].suffix):
            encoded = base64.b64encode(content).decode()
            contents[name] = {"image": f"data:{image_type};base64,{encoded}"}
        else:
            contents[name] = {"text": content.decode("utf-8-sig", "replace")}
    data = json.dumps(contents).replace("<", "\\u003c")
    return (
        f'{page}<script type="application/json" id="embedded-files">{data}</script>\n'
        f"<script>\n{SCRIPT.read_text('utf-8')}</script>\n"
    )
