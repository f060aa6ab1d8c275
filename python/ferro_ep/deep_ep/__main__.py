"""Makes `import deep_ep` resolve to FerroEP's drop-in, undoes that, or shows what it finds."""

import argparse
import sysconfig
from pathlib import Path

from ferro_ep.deep_ep._alias import install, status, uninstall
from ferro_ep.errors import Error


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m ferro_ep.deep_ep", description=__doc__)
    parser.add_argument("action", choices=("install", "uninstall", "status"))
    parser.add_argument(
        "--target",
        type=Path,
        default=sysconfig.get_path("purelib"),
        help="the folder for deep_ep.py (default: this environment's site-packages)",
    )
    parser.add_argument(
        "--override",
        action="store_true",
        help="come before another package that provides deep_ep, and leave that installed",
    )
    options = parser.parse_args(arguments)
    if options.action == "status":
        is_ours, finding = status()
        print(finding)
        parser.exit(0 if is_ours else 1)
    try:
        if options.action == "install":
            print(f"wrote {install(options.target, options.override)}")
        else:
            print("removed", *uninstall(options.target))
    except Error as error:
        parser.exit(1, f"error: {error}\n")
    except OSError as error:
        parser.exit(1, f"error: {error}; pass --target with a writable folder on PYTHONPATH\n")


if __name__ == "__main__":
    main()
