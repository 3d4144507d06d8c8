"""Keeps each helper's copy of the client's objects current.

Everything that a step can reach forms a graph. Each mutable object in it has a *node*, with a *handle* that
names it in every process and a shallow snapshot that shows when it has changed. The graph is walked twice
for each call:

- Before it, on the client. What changed since the last call is the script's doing, and the `Sender` turns
  it into an update that each helper's `Receiver` applies.
- After it, on every replica. What changed now is the step's doing and is not sent. Replicas only compare
  digests, to find the captured objects that they changed differently.
"""
