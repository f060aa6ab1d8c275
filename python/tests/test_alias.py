"""`import deep_ep` resolves to the drop-in only on request."""

import os
import subprocess
import sys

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


def test_an_event_runs_its_hook_once_on_leaving():
    event, calls = EventOverlap(EventHandle()), []
    event.register_hook_after_wait(lambda: calls.append(None))
    with event(release_handle=True):
        assert not calls
    event.current_stream_wait()
    assert (calls, event.event) == ([None], None)
