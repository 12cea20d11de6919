"""The one description of a checkpoint that all formats produce and all consumers read."""

from . import views
from .boxes import Box, row_major_strides
from .checksums import Checksums, Extent
from .dtypes import DType
from .layouts import Concatenated, EvenSplit, Fragment, Layout, Partitions, SingleFile, Tensor, partition_numel
from .model import WEIGHT, Catalog, FixedDType, Group, Json, Kind, Parameter, Training
from .tiles import Tile, TilingError, tiled

__all__ = [
    "WEIGHT",
    "Box",
    "Catalog",
    "Checksums",
    "Concatenated",
    "DType",
    "EvenSplit",
    "Extent",
    "FixedDType",
    "Fragment",
    "Group",
    "Json",
    "Kind",
    "Layout",
    "Parameter",
    "Partitions",
    "SingleFile",
    "Tensor",
    "Tile",
    "TilingError",
    "Training",
    "partition_numel",
    "row_major_strides",
    "tiled",
    "views",
]
