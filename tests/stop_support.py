"""What the tests of the stop switch share."""

from kyvvu_core import KyvvuBlockedError

STOP_ON_WIPE = {"name": "No wiping", "tool": "wipe", "then": "stop"}


def block_of(kv, task_id, name="work"):
    """The text of the step's block, or None if it ran."""
    try:
        kv.add_step("step.resource", name, verb="GET", task_id=task_id)
    except KyvvuBlockedError as block:
        return str(block)
    return None


def acts(records):
    """What operators did: each act's name, and what its record says."""
    done = (each for each in records if "operator" in each["properties"])
    return [(each["step_name"], each["properties"]["operator"]) for each in done]
