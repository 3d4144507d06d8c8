"""Tasks that run what they are sent, over connections that are authenticated and encrypted.

A client opens a `Link` to a `Server`, and names the *service* that is to answer its messages there. This package
has one service, which calls a function. Parameter servers and their workers are two more.
"""
