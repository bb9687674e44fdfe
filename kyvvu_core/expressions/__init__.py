"""The expressions of policies: CEL, compiled when a manifest is loaded."""
