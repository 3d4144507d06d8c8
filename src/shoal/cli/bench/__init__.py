"""`shoal bench`. Each contender runs in processes of its own, and they take turns."""
