"""maturin's build backend, pointed at the nvcc and libclang that pip installed beside it."""

import importlib.metadata
import os

from maturin import *  # noqa: F403


def _installed(distribution: str, name: str) -> str | None:
    try:
        files = importlib.metadata.files(distribution) or []
    except importlib.metadata.PackageNotFoundError:
        return None
    return next((str(file.locate()) for file in files if file.name == name), None)


# The user's own choice comes first. Without build isolation, the crate looks for the system's.
for variable, path in (
    ("NVCC", _installed("nvidia-cuda-nvcc", "nvcc")),
    ("LIBCLANG_PATH", _installed("libclang", "libclang.so")),
):
    if path is not None:
        os.environ.setdefault(variable, path)
