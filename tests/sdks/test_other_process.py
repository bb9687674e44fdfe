"""A paused run goes on in another process, with its history and for its own user."""

import json
import os
import subprocess
import sys

from sdk_support import ASK, Model, OpenAI, PydanticAI, call, shop
from support import ROOT, client

POLICIES = [
    ASK,
    {"name": "Buyers only", "tool": "refund", "require": "user.role == 'buyer'"},
    {"name": "One look-up", "tool": "look_up", "limit": {"max": 1, "scope": "task"}},
]
RESUME = f"""
import json, sys
import sdk_support
from sdk_support import Model, call, shop
from support import client

kv = client(*{POLICIES}, log_location="journal.db")
for name, saved in json.load(sys.stdin).items():
    model, ran = Model(call("look_up", order="b"), "Done."), []
    chat = getattr(sdk_support, name)(kv, model, shop(ran), on_blocked_tool="tell_agent")
    with kv.acting_for({{"id": "dana", "role": "manager"}}):
        print(name, chat.resume(saved, by="dana"), ran)
"""


def test_both_sdks_resume_in_another_process():
    kv, saved = client(*POLICIES, log_location="journal.db"), {}
    for sdk in (OpenAI, PydanticAI):
        model = Model(call("look_up", order="a"), call("refund", amount=900))
        chat = sdk(kv, model, shop([]), on_ask="pause")
        with kv.acting_for({"id": "bo", "role": "buyer"}):
            chat.run()
        saved[sdk.__name__] = chat.saved
    done = subprocess.run(
        [sys.executable, "-c", RESUME],
        input=json.dumps(saved),
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONPATH": str(ROOT / "tests")},
        timeout=200,
    )
    assert done.stdout == "OpenAI Done. [900]\nPydanticAI Done. [900]\n", done.stderr
