"""Who is in the job, and their devices. Nothing here imports torch."""
