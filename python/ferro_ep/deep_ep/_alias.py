"""Makes `import deep_ep` resolve to the drop-in."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

from ferro_ep.errors import InvalidArgumentError

_SOURCE = '''"""FerroEP's drop-in. Remove it with: python -m ferro_ep.deep_ep uninstall"""

from ferro_ep.deep_ep._alias import activate

activate()
'''


def activate() -> None:
    """Gives the drop-in's modules their second names, so that no class exists twice."""
    for name, module in list(sys.modules.items()):
        if name == "ferro_ep.deep_ep" or name.startswith("ferro_ep.deep_ep."):
            sys.modules[name.removeprefix("ferro_ep.")] = module


def _is_ours(path: Path) -> bool:
    return path.is_file() and b"ferro_ep.deep_ep._alias" in path.read_bytes()


def install(folder: Path) -> Path:
    found = importlib.machinery.PathFinder.find_spec("deep_ep", [str(folder), *sys.path])
    found = found or importlib.util.find_spec("deep_ep")
    if found and found.origin and not _is_ours(Path(found.origin)):
        raise InvalidArgumentError(f"deep_ep is installed at {found.origin}; uninstall it first")
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "deep_ep.py"
    path.write_text(_SOURCE)
    return path


def uninstall(folder: Path) -> Path:
    path = folder / "deep_ep.py"
    if not _is_ours(path):
        raise InvalidArgumentError(f"{folder} holds no alias; give the --target of the install")
    path.unlink()
    return path
