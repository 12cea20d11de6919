"""A catalog's tensors as torch tensors. This is the only package that imports torch, and it is imported on demand.

values       torch's dtypes, and the types of an optimizer's settings
reading      filling a torch tensor, or one rank's part of a DTensor
state_dict   `Checkpoint.state_dict`
model        matching a live model's tensors to a catalog's
optimizer    matching a live optimizer's parameters and groups to a catalog's
loading      `Checkpoint.load_into`
"""
