"""Turns a framework's event into a step: its template, its classification and its outcome."""
