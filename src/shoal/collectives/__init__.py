"""Operations that every replica takes part in: one interface, on shared memory or `torch.distributed`."""
