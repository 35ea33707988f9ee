"""Package the installed retrylab as a wheel, without the lessons, for the learner's CI.

A CI runner cannot access a local clone, a private repository or an unpushed commit. Packaging the
installed files works for any installation method, and needs no network or build tools.
"""

from __future__ import annotations

import io
import zipfile
from base64 import urlsafe_b64encode
from hashlib import sha256
from importlib.metadata import distribution
from pathlib import Path

from retrylab.core.ignored_files import IGNORED_NAMES

_PACKAGE = Path(__file__).resolve().parent.parent
_WHEEL_METADATA = (
    b"Wheel-Version: 1.0\nGenerator: retrylab\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
)


def pack_wheel() -> tuple[str, bytes]:
    """Return the wheel's file name and content. The output is byte-for-byte reproducible."""
    installed = distribution("retrylab")
    stem = f"retrylab-{installed.version}"
    files = {}
    for path in sorted(_PACKAGE.rglob("*")):
        relative = path.relative_to(_PACKAGE.parent)
        if path.is_file() and {*IGNORED_NAMES, "_course"}.isdisjoint(relative.parts):
            files[relative.as_posix()] = path.read_bytes()
    for name in ("METADATA", "entry_points.txt"):
        files[f"{stem}.dist-info/{name}"] = (installed.read_text(name) or "").encode()
    files[f"{stem}.dist-info/WHEEL"] = _WHEEL_METADATA
    record = f"{stem}.dist-info/RECORD"
    lines = [f"{name},sha256={_compute_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[record] = "".join([*lines, f"{record},,\n"]).encode()

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)  # The default timestamp (1980) is reproducible.
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return f"{stem}-py3-none-any.whl", buffer.getvalue()


def _compute_digest(data: bytes) -> str:
    return urlsafe_b64encode(sha256(data).digest()).rstrip(b"=").decode()
