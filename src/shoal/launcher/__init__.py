"""Starting a cluster's tasks and seeing them to their end. Nothing here imports torch."""
