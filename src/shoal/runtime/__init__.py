"""Starting, watching and stopping processes, and sending a call to them."""
