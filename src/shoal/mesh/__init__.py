"""Models that are split over a mesh, by PyTorch's FSDP2 and tensor parallelism."""
