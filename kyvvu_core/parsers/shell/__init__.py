"""What a shell command would do, and which files a tool's arguments name. Nothing is run."""
