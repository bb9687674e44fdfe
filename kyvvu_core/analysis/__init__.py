"""What a manifest does, found by searching the engine's own machines.

`variables` and `letters` reduce the endless possible steps to the few that some policies can tell
apart, `search` walks the machines over those, and `questions` confirms what it finds on the real
engine. `check` and `diff` only ask questions.
"""
