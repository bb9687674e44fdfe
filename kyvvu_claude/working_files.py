"""The files outside the project that Claude Code itself tells the model to use."""

import os
import re
from pathlib import Path
from typing import Any


def is_working_file(event: dict[str, Any]) -> bool:
    """Whether a file tool's call is about a plan, memory, skill, scratch file or saved output."""
    tool, arguments = event["tool_name"], event["tool_input"]
    given = arguments.get("path" if tool == "Grep" else "file_path")
    if tool not in ("Read", "Grep", "Write", "Edit") or not given:
        return False
    path, session = Path(event["cwd"], given).resolve(), event["session_id"]
    transcripts = Path(event["transcript_path"]).resolve().parent
    config = transcripts.parent.parent
    temporary = Path(os.environ.get("CLAUDE_CODE_TMPDIR") or os.environ.get("TMPDIR") or "/tmp")
    is_read = tool in ("Read", "Grep")

    folders = [config / "plans", transcripts / "memory"]
    if repository := _repository(Path(event["cwd"])):  # All its folders share one memory.
        folders.append(config / "projects" / re.sub("[^A-Za-z0-9]", "-", repository) / "memory")
    if is_read:
        folders += [transcripts / session, config / "skills", config / "plugins" / "cache"]
    for each in {temporary.resolve(), Path("/tmp").resolve()}:
        outputs = each / f"claude-{os.getuid()}" / transcripts.name / session
        folders.append(outputs if is_read else outputs / "scratchpad")
    return any(map(path.is_relative_to, folders))


def _repository(folder: Path) -> str | None:
    return next((str(each) for each in (folder, *folder.parents) if (each / ".git").exists()), None)
