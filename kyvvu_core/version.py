"""The version of all the packages."""

__version__ = "0.1.0"
