"""Reading what `torch.save` wrote, without torch and without running any of it."""

from .archive import TorchFile, TorchFiles, damaged_archives
from .inert import STAND_IN, Name, Opaque
from .values import StoredTensor

__all__ = ["STAND_IN", "Name", "Opaque", "StoredTensor", "TorchFile", "TorchFiles", "damaged_archives"]
