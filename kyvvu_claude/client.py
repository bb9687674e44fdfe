"""The hook's command, `client.py EVENT AGENT MANIFEST...`: asks the resident process.

It runs several times for each tool call, so it is a script that imports next to nothing.
"""

import _socket  # `socket` would take as long to import as Python takes to start.
import os
import sys
from hashlib import sha256

TIMEOUT_SECONDS = 660
"""Longer than a person is given to answer in the inbox."""
_SETTINGS = ("KV_", "CLAUDE_CODE_SHELL_PREFIX", "CLAUDE_CODE_ENTRYPOINT")
"""The variables that the resident process reads."""


def refusal(event: str, reason: str) -> dict[str, object]:
    """The answer that stops what an event is about. Each event understands only its own."""
    if event == "PreToolUse":
        return specific(event, permissionDecision="deny", permissionDecisionReason=reason)
    if event == "MessageDisplay":
        return specific(event, displayContent=reason)
    if event in ("UserPromptSubmit", "PreCompact"):
        return {"decision": "block", "reason": reason}
    return {"continue": False, "stopReason": reason}


def specific(event: str, **fields: object) -> dict[str, object]:
    return {"hookSpecificOutput": {"hookEventName": event, **fields}}


def connect(arguments: list[str]) -> _socket.socket:
    """Reach the resident process for these arguments and settings, starting it if need be."""
    folder = os.path.expanduser("~/.kyvvu/claude")
    os.makedirs(folder, 0o700, exist_ok=True)
    os.chdir(folder)  # A socket's path may have only about 100 characters.
    if (status := os.stat(".")).st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} must belong to you, and be closed to others (mode 700)")
    settings = sorted(each for each in os.environ.items() if each[0].startswith(_SETTINGS))
    installation = (os.uname().nodename, sys.executable, os.stat(__file__).st_mtime)
    name = sha256(ascii((arguments, settings, installation)).encode()).hexdigest()[:32]
    connection = _socket.socket(_socket.AF_UNIX)
    if connection.connect_ex(name):
        import fcntl

        with open("lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Parallel hooks start one process between them.
            if connection.connect_ex(name):
                start_resident(name, arguments)
                connection.connect(name)
    connection.settimeout(TIMEOUT_SECONDS - 5)
    return connection


def start_resident(name: str, arguments: list[str]) -> None:
    """It is handed a socket that listens already, so that hooks can queue while it loads."""
    import socket
    from subprocess import DEVNULL, Popen

    if os.path.exists(name):
        os.unlink(name)
    with socket.create_server(name, family=socket.AF_UNIX) as listener, open("log", "a") as log:
        command = [sys.executable, "-E", "-m", "kyvvu_claude.resident", *arguments]
        Popen(command, stdin=listener.fileno(), stdout=DEVNULL, stderr=log, start_new_session=True)


def ask(arguments: list[str], event: bytes) -> bytes:
    connection = connect(arguments)
    connection.sendall(event)
    connection.shutdown(_socket.SHUT_WR)
    answer = b"".join(iter(lambda: connection.recv(65536), b""))
    if not answer.endswith(b"\n"):
        raise ConnectionError("its process ended: see ~/.kyvvu/claude/log")
    return answer


def main(name: str, *options: str) -> None:
    try:
        root = os.environ.get("CLAUDE_PROJECT_DIR") or os.getcwd()
        arguments, event = [root, *options], sys.stdin.buffer.read()
        try:
            answer = ask(arguments, event)
        except ConnectionError:  # It may have been killed, or left just as we came.
            answer = ask(arguments, event)
    except Exception as error:
        import json

        answer = json.dumps(refusal(name, f"Kyvvu could not judge this. {error}")).encode()
    sys.stdout.buffer.write(answer)
    if b'"permissionDecision": "deny"' in answer or b'"decision": "block"' in answer:
        sys.stderr.buffer.write(answer)
        sys.exit(2)  # This blocks even if other output has spoiled the answer.


if __name__ == "__main__":
    main(*sys.argv[1:])
