"""Fast non-cryptographic hashes, for change detection."""

import hashlib
import json
from pathlib import Path
from typing import Any

import xxhash


def hash_json(content: Any) -> str:
    """Return the hex digest of JSON-serialisable `content`, ignoring the order of keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def hash_file(path: Path) -> str:
    """Return the hex digest of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
