"""How the tasks of a synchronous job find each other, and notice that one is lost."""
