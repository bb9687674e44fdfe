"""The wall time of a Claude Code hook under `coding-agent`, beside that of `python -c pass`."""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from uuid import uuid4

from kyvvu_claude import client

BARE = shlex.join([sys.executable, "-c", "pass"])


def events(session):
    """Those of one tool call. With the model call that follows, they make two steps."""
    call = {"tool_name": "Bash", "tool_input": {"command": "git diff --stat | tail -n 20"}}
    call |= {"tool_use_id": str(uuid4()), "tool_response": {"stdout": "2 files changed\n" * 20}}
    about = {"session_id": session, "transcript_path": "none", "cwd": os.getcwd()}
    for name in ("PreToolUse", "PostToolUse", "PostToolBatch"):
        yield name, json.dumps({"hook_event_name": name, **about, **call, "tool_calls": [call]})


def seconds(command, event, answer):
    """Through a shell, as Claude Code runs a hook."""
    start = time.perf_counter()
    done = subprocess.run(command, shell=True, input=event, capture_output=True, text=True)
    assert done.stdout == answer, done
    return time.perf_counter() - start


def measure(commands, steps, rounds):
    session, root = str(uuid4()), os.getcwd()
    # The history is sent from this process, which is quicker than starting a hook for each event.
    arguments = [root, *shlex.split(commands["PreToolUse"], comments=True)[5:]]
    for _ in range(steps // 2):
        for _, event in events(session):
            assert client.ask(arguments, event.encode()) == b"{}\n"
    os.chdir(root)
    ours, bare = {}, []
    for _ in range(rounds):
        for name, event in events(session):
            ours.setdefault(name, []).append(seconds(commands[name], event, "{}\n"))
            bare.append(seconds(BARE, event, ""))
    return max(map(median, ours.values())), median(bare)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as home:
        os.environ.clear()
        os.environ.update(HOME=home, PATH=os.defpath)
        os.mkdir(project := f"{home}/project")
        os.chdir(project)
        subprocess.run([sys.executable, "-m", "kyvvu_core", "claude", "install"], check=True)
        hooks = json.loads(Path(".claude/settings.json").read_text())["hooks"]
        commands = {name: groups[0]["hooks"][0]["command"] for name, groups in hooks.items()}
        print(
            "\n| Step | The slowest hook | `python -c pass` | Ratio, at most 2 |\n|--:|--:|--:|--:|"
        )
        try:
            for steps in (10, 1000):
                hook, bare = measure(commands, steps, rounds)
                print(
                    f"| {steps:,} | {hook * 1e3:.1f} ms | {bare * 1e3:.1f} ms | {hook / bare:.2f} |"
                )
        finally:
            for file in Path(home).glob(".kyvvu/claude/*.pid"):
                os.kill(int(file.read_text()), signal.SIGTERM)


if __name__ == "__main__":
    main()
