"""What a shell command would do, and which files a tool's arguments name. Nothing is run.

A command is followed in three layers, each a subclass of the next: `script.py` has the statements,
`expansions.py` the words, and `programs.py` what one program does, going by `shell.yaml`.
"""
