"""The bundled manifests, as package data."""
