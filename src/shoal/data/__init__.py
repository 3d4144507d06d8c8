"""Splitting input between replicas."""
