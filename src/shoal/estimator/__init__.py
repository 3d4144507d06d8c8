"""The managed loop, and what each task of a cluster does in it."""
