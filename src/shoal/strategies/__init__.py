"""The strategies, and the two sides of `run`: the client and its helpers."""
