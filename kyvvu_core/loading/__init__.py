"""Reads YAML files and settings, and says where a mistake is."""
