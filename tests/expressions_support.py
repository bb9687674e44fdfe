"""Short ways to write manifests with expressions, and to try calls under them."""

import textwrap

from support import client, write_yaml

from kyvvu_core import KyvvuBlockedError


def shop(text, **settings):
    """A client under a manifest named `shop`, in a task."""
    manifest = write_yaml("shop.yaml", "name: shop\n" + textwrap.dedent(text).lstrip("\n"))
    kv = client(policy_file=manifest, **settings)
    kv.start_task()
    return kv


def block(kv, name, result=None, /, **arguments):
    """The block that a tool call meets, or None if it runs and gives `result`."""
    try:
        kv.runner.turn().open().tool(name, arguments).run(lambda **_: result)
    except KyvvuBlockedError as error:
        return error
    return None
