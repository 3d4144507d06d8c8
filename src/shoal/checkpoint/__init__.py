"""Saving and restoring. `docs/checkpoints.md` describes the format, which every later release must go on reading."""
