"""Averages checkpoints that are already on disk.

Each format is read as a map of where its tensors' bytes lie. The output is a copy of the last
checkpoint with the mean written over those bytes, so it keeps all else that the last one has.
"""
