"""These tests run on ranks as the package's own do, whose folder must be on the path."""

import runpy
from pathlib import Path

_shared = runpy.run_path(str(Path(__file__).parents[1] / "tests/conftest.py"))
globals().update({name: value for name, value in _shared.items() if not name.startswith("_")})
