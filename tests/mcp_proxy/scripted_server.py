"""A stdio server that follows a JSON file, which it reads again for each request.

`tools`, `prompts` and `resources` are listed one to a page. `replies` maps a name or a method to
the messages that answer it: one without a `method` is the response, and text is printed as it is.
`repeats` is the same for a request that has a `requestState`. The text `exit` ends the process.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

FILE = Path(sys.argv[1])


def replies(method, params, script):
    given = script.get("repeats" if "requestState" in params else "replies", {})
    if (name := params.get("name", method)) in given:
        return given[name]
    if method == "initialize":
        capabilities = {"tools": {}, "tasks": {"list": {}}}
        about = {"serverInfo": {"name": "scripted", "version": "1"}, "capabilities": capabilities}
        return [{"result": {"protocolVersion": params["protocolVersion"], **about}}]
    if method == "server/discover":
        return [{"error": {"code": -32601, "message": "Method not found"}}]
    if method.endswith("/list"):
        sort, at = (
            method.split("/")[-2].replace("templates", "resourceTemplates"),
            int(params.get("cursor", 0)),
        )
        items = script.get(sort, [])
        more = {"nextCursor": str(at + 1)} if items[at + 1 :] else {}
        return [{"result": {sort: items[at : at + 1], **more}}]
    return [{"result": {"content": [{"type": "text", "text": f"done by {FILE.stem}"}]}}]


FILE.with_suffix(".env").write_text(json.dumps(list(os.environ)))
if is_stubborn := json.loads(FILE.read_text()).get("stubborn"):
    child = subprocess.Popen(["sleep", "100"])
    FILE.with_suffix(".pids").write_text(f"{os.getpid()} {child.pid}")
for line in sys.stdin:
    with FILE.with_suffix(".log").open("a") as log:
        log.write(line)
    request = json.loads(line)
    if "method" in request and "id" in request:
        for reply in replies(request["method"], request["params"], json.loads(FILE.read_text())):
            if reply == "exit":
                sys.exit()
            is_text = isinstance(reply, str)
            own = {} if is_text or "method" in reply else {"id": request["id"]}
            print(reply if is_text else json.dumps({"jsonrpc": "2.0", **own, **reply}), flush=True)
if is_stubborn:
    time.sleep(100)
