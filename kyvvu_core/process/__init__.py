"""What keeps Kyvvu sound inside a Python process: across forks, threads and coroutines."""

# Importing these two installs the hooks that every `Lock` depends on.
from kyvvu_core.process import forks, greenlets
from kyvvu_core.process.locks import Lock

__all__ = ["Lock", "forks", "greenlets"]
