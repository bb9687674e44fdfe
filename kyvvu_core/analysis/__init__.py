"""What a manifest does: on every possible path (`check`, `diff`), and on recorded ones (`replay`).

`variables` and `alphabet` reduce the endless possible steps to the few that the policies can tell
apart. `graph` walks the engine's own machines over those, and `search` has the real engine confirm
each path that is found. `check` and `diff` only put questions to `search`.

An *abstract* graph covers every real path and perhaps more, so it can prove that there is none.
A *concrete* graph is made of real steps, perhaps too few, so it can give an example.

`replay` and `summary`, which has the figures of `kyvvu report`, read a journal and search nothing.
"""
