"""Forms a group of the ranks that are left, for callers that have no process group of them.

The job's own group will not do: it waits for every rank, and its store may have ended with the
rank that served it. So each rank serves a noticeboard over TCP. Only its owner writes to it, and
only those who know the job's secret can read it.
"""

import contextlib
import enum
import hashlib
import hmac
import secrets
import socket
import socketserver
import threading
import time
import warnings
import weakref
from concurrent import futures

from ferro_ep._gather import absent
from ferro_ep._group import Group

_SET_UP = "the set-up of a roll call"
# The notice of a rank that is in a roll call. Its value is new each time.
_PRESENT = b"present"
_GREETING, _END = b"+", b"."
_MOST_REQUEST_BYTES = 256
# The longest that set-up waits to learn whether the ranks can reach each other.
_TRIAL_SECONDS = 5.0


class _Absence(enum.Enum):
    ENDED = "its process has ended"
    SILENT = "it is stopped or cut off"
    BUSY = "it is running, but has not posted the notice"


class _Board(socketserver.ThreadingTCPServer):
    """Answers a request for a notice as soon as that is posted."""

    daemon_threads, request_queue_size = True, socket.SOMAXCONN

    def __init__(self, interface: str, secret: bytes, patience: float) -> None:
        super().__init__((interface, 0), _Request)
        self.secret, self.patience = secret, patience
        self.notices: dict[bytes, bytes] = {}
        self.changed, self.is_stopped = threading.Condition(), False
        threading.Thread(target=self._serve, name="ferro_ep roll call", daemon=True).start()

    def post(self, name: bytes, value: bytes) -> None:
        with self.changed:
            self.notices[name] = value
            self.changed.notify_all()

    def withdraw(self, name: bytes) -> None:
        with self.changed:
            del self.notices[name]

    def stop(self) -> None:
        """Never waits, since the garbage collector may call it."""
        self.socket.shutdown(socket.SHUT_RDWR)

    def _serve(self) -> None:
        with self.socket, contextlib.suppress(OSError):
            while True:
                self.process_request(*self.get_request())
        with self.changed:
            self.is_stopped = True
            self.changed.notify_all()


class _Request(socketserver.StreamRequestHandler):
    server: _Board
    timeout = _TRIAL_SECONDS

    def handle(self) -> None:
        board = self.server
        with contextlib.suppress(OSError):
            secret, _, name = self.rfile.readline(_MOST_REQUEST_BYTES).strip().partition(b" ")
            if not hmac.compare_digest(secret, board.secret):
                return
            self.wfile.write(_GREETING)
            with board.changed:
                board.changed.wait_for(
                    lambda: name in board.notices or board.is_stopped, board.patience
                )
                value = board.notices.get(name)
            if value is not None:
                self.wfile.write(value + _END)


class RollCall:
    """Making it is collective over `group`. Calling it needs only the ranks that are left."""

    def __init__(self, group: Group, timeout: float) -> None:
        # The others may first spend one timeout waiting for a lost rank in a call.
        self._group, self._timeout = group, 2 * timeout
        found = group.all_gather_json([socket.gethostname(), secrets.token_hex()], _SET_UP)
        hosts, self._secret = [host for host, _ in found], found[0][1].encode()
        is_local = len(set(hosts)) == 1
        self._board = _Board("127.0.0.1" if is_local else "", self._secret, 4 * timeout)
        self.close = weakref.finalize(self, self._board.stop)
        # A forked child that exits must not stop its parent's socket.
        self.close.atexit = False
        self._board.post(b"trial", b"")
        ports = group.all_gather_json(self._board.server_address[1], _SET_UP)
        self._addresses = list(
            zip(["127.0.0.1"] * len(hosts) if is_local else hosts, ports, strict=True)
        )

        # A firewall or an unknown name would later pass for the loss of a rank.
        peer = (group.rank + 1) % group.size
        reached = self.read([peer], b"trial", min(timeout, _TRIAL_SECONDS))[peer] == b""
        self._works = all(group.all_gather_json(reached, _SET_UP))
        if not self._works:
            warnings.warn(
                "the ranks cannot reach each other by host name over TCP, so they cannot clean "
                "their masks without a lost rank; check the hosts' names and firewalls",
                RuntimeWarning,
                stacklevel=2,
            )

    def call(self) -> tuple[Group, list[int]]:
        """Returns the group of the ranks that call it now, and the ranks that have ended.

        It does not wait for those that have ended. Others are left out at the deadline, unless
        they run and are not outnumbered: then it may well be this rank that is out of step.
        """
        if not self._works:
            return self._group.for_regroup(), []
        self._board.post(_PRESENT, secrets.token_hex().encode())
        try:
            answers = self.read(list(range(self._group.size)), _PRESENT, self._timeout)
            present = {rank: it for rank, it in answers.items() if isinstance(it, bytes)}
            busy = [rank for rank, it in answers.items() if it is _Absence.BUSY]
            if len(busy) >= len(present):
                raise absent(busy, self._timeout)
            members = _Members(self, self._group.rank, present)
            members.all_gather(b"", "a roll call")
        finally:
            self._board.withdraw(_PRESENT)
        return members, [rank for rank, it in answers.items() if it is _Absence.ENDED]

    def gather(self, ranks: list[int], name: bytes, value: bytes) -> list[bytes]:
        self._board.post(name, value)
        answers = self.read(ranks, name, self._timeout)
        if missing := [rank for rank, it in answers.items() if isinstance(it, _Absence)]:
            raise absent(missing, self._timeout)
        return [it for it in answers.values() if isinstance(it, bytes)]

    def read(self, ranks: list[int], name: bytes, seconds: float) -> dict[int, bytes | _Absence]:
        deadline = time.monotonic() + seconds
        answers: dict[int, futures.Future[bytes | _Absence]] = {r: futures.Future() for r in ranks}

        def ask(rank: int) -> None:
            answers[rank].set_result(self._ask(rank, name, deadline))

        # An executor's threads would hold up the exit after Ctrl-C.
        for rank in ranks:
            threading.Thread(target=ask, args=(rank,), daemon=True).start()
        return {rank: answer.result() for rank, answer in answers.items()}

    def _ask(self, rank: int, name: bytes, deadline: float) -> bytes | _Absence:
        def seconds_left() -> float:
            return max(deadline - time.monotonic(), 1e-3)

        reply = b""
        try:
            with socket.create_connection(self._addresses[rank], seconds_left()) as connection:
                connection.sendall(b"%s %s\n" % (self._secret, name))
                while part := connection.recv(1 << 16):
                    reply += part
                    connection.settimeout(seconds_left())
        except ConnectionError:
            return _Absence.ENDED
        except OSError:
            return _Absence.BUSY if reply else _Absence.SILENT
        return reply[1:-1] if reply[1:].endswith(_END) else _Absence.ENDED


class _Members(Group):
    """The ranks that answered one roll call. Those who saw other answers never meet them."""

    def __init__(self, roll_call: RollCall, own: int, present: dict[int, bytes]) -> None:
        self._roll_call, self._ranks, self._gathers = roll_call, list(present), 0
        self._name = hashlib.sha256(b"".join(present.values())).hexdigest().encode()
        self.rank, self.size = self._ranks.index(own), len(present)

    def _all_gather(self, value: bytes) -> list[bytes]:
        self._gathers += 1
        return self._roll_call.gather(self._ranks, b"%s/%d" % (self._name, self._gathers), value)
