"""Reads what SmartSim's `TrainingDataUploader`, or any SmartRedis client, appends to a list."""

from feedline.stream.smartredis.source import SmartRedisList

__all__ = ["SmartRedisList"]
