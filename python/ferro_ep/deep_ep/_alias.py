"""Makes `import deep_ep` resolve to the drop-in."""

import importlib.machinery
import importlib.util
import shutil
import site
import sys
from pathlib import Path

from ferro_ep.errors import InvalidArgumentError

_SOURCE = '''"""FerroEP's drop-in. Remove it with: python -m ferro_ep.deep_ep uninstall"""

from ferro_ep.deep_ep._alias import activate

activate()
'''
# The folder of an alias that overrides another package. A .pth file puts it first on `sys.path`.
_OVERRIDE = "_ferro_ep_alias"


def activate() -> None:
    """Gives the drop-in's modules their second names, so that no class exists twice."""
    for name, module in list(sys.modules.items()):
        if name == "ferro_ep.deep_ep" or name.startswith("ferro_ep.deep_ep."):
            sys.modules[name.removeprefix("ferro_ep.")] = module
    # Megatron looks into this extension of DeepEP to see what `HybridEPBuffer` can do.
    sys.modules["hybrid_ep_cpp"] = sys.modules["ferro_ep.deep_ep.hybrid_ep_buffer"]


def _is_ours(path: Path) -> bool:
    return path.is_file() and b"ferro_ep.deep_ep._alias" in path.read_bytes()


def in_use(*first: Path) -> Path | None:
    """The file that `import deep_ep` finds, if the `first` folders are put before `sys.path`."""
    found = importlib.machinery.PathFinder.find_spec("deep_ep", [*map(str, first), *sys.path])
    found = found or importlib.util.find_spec("deep_ep")
    return Path(found.origin) if found and found.origin else None


def status() -> tuple[bool, str]:
    """Whether `import deep_ep` gives the drop-in, and a sentence that says what it gives."""
    if (path := in_use()) is None:
        return False, "deep_ep is not installed"
    whose = "FerroEP's drop-in" if _is_ours(path) else "another package"
    return _is_ours(path), f"deep_ep is {whose}, at {path}"


def install(folder: Path, override: bool = False) -> Path:
    """With `override` it comes before any other `deep_ep`, and changes none of that one's files."""
    if override:
        if folder.resolve() not in map(Path.resolve, map(Path, _site_folders())):
            raise InvalidArgumentError(
                f"Python reads no .pth file in {folder}; leave --target out, or give a folder of "
                "site-packages"
            )
        path = _write_alias(folder.resolve() / _OVERRIDE)
        line = f"import sys; sys.path.insert(0, {str(path.parent)!a})\n"
        (folder / f"{_OVERRIDE}.pth").write_text(line)
        return path
    if (found := in_use(folder)) is not None and not _is_ours(found):
        raise InvalidArgumentError(
            f"deep_ep is installed at {found}; uninstall it first, or pass --override"
        )
    return _write_alias(folder)


def uninstall(folder: Path) -> list[Path]:
    """Undoes either kind of install, and returns what it removed."""
    plain, override, removed = folder / "deep_ep.py", folder / _OVERRIDE, []
    if _is_ours(plain):
        plain.unlink()
        removed.append(plain)
    if _is_ours(override / "deep_ep.py"):
        (folder / f"{_OVERRIDE}.pth").unlink(missing_ok=True)
        shutil.rmtree(override)
        removed.append(override)
    if not removed:
        raise InvalidArgumentError(f"{folder} holds no alias; give the --target of the install")
    return removed


def _write_alias(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "deep_ep.py"
    path.write_text(_SOURCE)
    return path


def _site_folders() -> list[str]:
    of_user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [*site.getsitepackages(), *of_user]
