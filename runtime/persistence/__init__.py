"""Saving and loading an engine. This package handles the tensors, and `ckptsvc.formats` the files."""
