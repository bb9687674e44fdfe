"""What keeps Kyvvu sound inside a Python process: across forks, threads and coroutines."""
