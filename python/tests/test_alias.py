"""`import deep_ep` resolves to the drop-in only on request."""

import importlib
import os
import site
import subprocess
import sys
from unittest import mock

import pytest

from ferro_ep.deep_ep import EventHandle, EventOverlap
from ferro_ep.deep_ep.__main__ import main

IMPORTS = """
from deep_ep.utils import EventHandle, EventOverlap
from deep_ep.buffers.elastic import ElasticBuffer
import deep_ep, ferro_ep.deep_ep as ours
assert deep_ep is ours and ElasticBuffer is ours.ElasticBuffer
assert (EventHandle, EventOverlap) == (ours.EventHandle, ours.EventOverlap)
"""


def test_install_and_uninstall(tmp_path):
    assert "deep_ep" not in sys.modules
    for _ in range(2):
        main(["install", "--target", str(tmp_path)])
    path = os.pathsep.join([str(tmp_path), *sys.path])
    environment = {**os.environ, "PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
    subprocess.run([sys.executable, "-c", IMPORTS], env=environment, check=True, timeout=120)
    main(["uninstall", "--target", str(tmp_path)])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("file", ["deep_ep.py", "deep_ep/__init__.py"])
def test_a_real_deep_ep_is_left_alone(tmp_path, capsys, file):
    real = tmp_path / file
    real.parent.mkdir(exist_ok=True)
    real.write_text("real = True")
    for action, message in (("install", "uninstall it first"), ("uninstall", "holds no alias")):
        with pytest.raises(SystemExit):
            main([action, "--target", str(tmp_path)])
        assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.rglob("*.py")] == ["real = True"]


def test_an_override_wins_until_it_is_uninstalled(tmp_path, capsys):
    real = tmp_path / "deep_ep/__init__.py"
    real.parent.mkdir()
    real.write_text("real = True")

    def assert_status(code, words):
        with mock.patch.object(sys, "path", sys.path.copy()):
            site.addsitedir(str(tmp_path))
            importlib.invalidate_caches()
            with pytest.raises(SystemExit) as exited:
                main(["status"])
        assert (exited.value.code, words in capsys.readouterr().out) == (code, True)

    override = ["install", "--override", "--target", str(tmp_path)]
    with pytest.raises(SystemExit):
        main(override)
    assert "reads no .pth file" in capsys.readouterr().err
    assert_status(1, f"another package, at {real}")
    with mock.patch.object(site, "getsitepackages", return_value=[str(tmp_path)]):
        main(override)
    assert_status(0, "FerroEP's drop-in")
    main(["uninstall", "--target", str(tmp_path)])
    assert_status(1, f"another package, at {real}")
    assert set(tmp_path.rglob("*")) == {real.parent, real}


def test_an_event_runs_its_hook_once_on_leaving():
    event, calls = EventOverlap(EventHandle()), []
    event.register_hook_after_wait(lambda: calls.append(None))
    with event(release_handle=True):
        assert not calls
    event.current_stream_wait()
    assert (calls, event.event) == ([None], None)
