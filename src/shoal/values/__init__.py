"""Contexts, per-replica values and variables."""
