"""The version that the runtime reports."""

from ckptsvc._version import __version__ as _release

VERSION = f"0.20.3+ckptsvc.{_release}"
"""Starts with the DeepSpeed version whose interface this implements, because scripts check it."""
