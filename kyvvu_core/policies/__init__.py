"""Turns manifests into checked policies, and keeps the set in force up to date."""
