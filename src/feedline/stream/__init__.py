"""Trains on data that is still being written, through Redis.

A simulation needs only `writer`, `wire_format`, `server` and `redis_internals`, which must never import torch.
"""
