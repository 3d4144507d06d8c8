"""Asynchronous training: a coordinator hands functions to workers, and the variables live on parameter servers.

- `journal`, `dispatcher` and `worker` carry a function to a worker, and to another if that one is lost.
- `shards` is what a server does. `store` is what its clients do: they keep copies current, and commit updates.
- `tensors`, `tables` and `optimizers` make plain PyTorch objects go through a store, once `home` has adopted them.
"""
