"""The container: a description and some arrays, checksummed and written atomically."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.checkpoints.migrations import MIGRATIONS
from deepity.memory import require_memory

FORMAT, VERSION = "deepity", 2
# Windows will not replace a file that is open, as a virus scanner's or a reader's briefly is.
RETRY_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)

type FilePath = str | os.PathLike[str]
Description = dict[str, Any]
Arrays = dict[str, NDArray[Any]]


class CheckpointError(ValueError):
    """A file that cannot be loaded. No network has been changed."""


class FileInUseError(PermissionError):
    """A file could not be replaced, and its new contents are in another beside it."""


def write(path: FilePath, description: Description, arrays: Arrays) -> None:
    from safetensors.numpy import save

    arrays = {name: np.asarray(x, order="C") for name, x in arrays.items()}
    text = json.dumps(description, allow_nan=False, separators=(",", ":"))
    metadata = {"format": FORMAT, "version": str(VERSION), "description": text}
    _replace(path, save(arrays, metadata | {"sha256": checksum(text, arrays)}))


def read(path: FilePath) -> tuple[Description, Arrays]:
    from safetensors import SafetensorError, safe_open

    path = os.path.expanduser(path)
    size = os.stat(path).st_size
    with refusing(path):
        if not os.path.isfile(path):
            raise CheckpointError("it is not a file.")
        require_memory("it", 2 * size, "")
        try:
            with safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                _check_version(metadata)
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise CheckpointError(
                f"it is truncated, damaged, or not a safetensors file ({error})."
            ) from error
        if metadata.get("sha256") != checksum(metadata["description"], arrays):
            raise CheckpointError("it has been altered or damaged: its checksum does not match.")
        description = json.loads(metadata["description"])
        for version in range(int(metadata["version"]), VERSION):
            MIGRATIONS[version](description, arrays)
        return description, arrays


def location(path: FilePath) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def checksum(text: str, arrays: Mapping[str, NDArray[Any]]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"\n{name} {array.dtype.name} {list(array.shape)}\n".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


@contextmanager
def refusing(path: FilePath) -> Iterator[None]:
    """Whatever the contents of this file make go wrong is a `CheckpointError` that names it."""
    try:
        yield
    except (ValueError, MemoryError) as error:
        raise CheckpointError(f"Cannot load {os.fspath(path)!r}: {error}".strip()) from error
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError) as error:
        raise CheckpointError(
            f"Cannot load {os.fspath(path)!r}: it is malformed ({error!r})."
        ) from error


def _check_version(metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise CheckpointError(
            "it is a safetensors file, but not a Deepity checkpoint. For bare weights, use "
            "net.load_state_dict(path)."
        )
    if (version := int(metadata["version"])) > VERSION:
        raise CheckpointError(
            f"its format is version {version}, newer than this release's {VERSION}. "
            "Upgrade Deepity."
        )
    if metadata["version"] not in map(str, range(1, VERSION + 1)):
        raise CheckpointError(f"there is no format version {metadata['version']!r}.")


def _replace(path: FilePath, contents: bytes) -> None:
    """Until the new file is whole and on the disk, the old one stays as it is."""
    target = location(path)
    if not os.path.basename(path) or (target.exists() and not target.is_file()):
        raise OSError(f"Cannot save to {os.fspath(path)!r}: it is a folder or a device.")
    if target.exists() and not target.stat().st_mode & 0o222:  # a rename would not notice
        raise PermissionError(f"Cannot save to {os.fspath(path)!r}: it is read-only.")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        _rename(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def _rename(draft: Path, target: Path) -> None:
    for seconds in (0, *RETRY_SECONDS):
        time.sleep(seconds)
        with suppress(PermissionError):
            draft.replace(target)
            return
    kept = draft.replace(target.with_stem(f"{target.stem}.unsaved"))
    raise FileInUseError(
        f"Cannot replace {str(target)!r}: another program has it open, or it is another user's. "
        f"The new checkpoint is in {str(kept)!r}."
    )
