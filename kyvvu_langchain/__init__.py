"""Kyvvu for LangChain and LangGraph."""
