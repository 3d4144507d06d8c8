"""What makes an ordinary training step give the numbers of the global batch."""
