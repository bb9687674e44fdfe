"""Tells people of a waiting call, its answer, a block and a stop.

`watcher` finds what has happened in the database, `events` words it, `queue` keeps it, and `sender`
delivers it. All of that runs in the background, so no request does any of it.
"""
