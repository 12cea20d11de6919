"""The optimizer.pt or optimizer.bin that the Hugging Face Trainer, Accelerate or a script saves beside a model."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from ...catalog import Catalog
from ...catalog.wrappers import NameIndex
from ...errors import CkptsvcError
from ...storage import File, Store
from ...wording import some
from ..dcp.metadata import Entry
from ..dcp.optimizer import OptimizerStates, split_off_optimizers
from ..torchfile import TorchFiles, fields
from ..torchfile.positions import UnknownOrder, may_be_trained
from .tree import SavedTree, TorchOptimizer, is_optimizer, overwritten_state

_FILES = ("optimizer.pt", "optimizer.bin")
_FIRST_MODEL = re.compile(r"(pytorch_|adapter_|diffusion_pytorch_)?model(_fsdp)?[-.].*")


def optimizer_path(store: Store, catalog: Catalog) -> str | None:
    """Only for a model without optimizer state of its own, under the name that trainers give their first model."""
    if catalog.groups or catalog.optimizer_problem or not _FIRST_MODEL.fullmatch(catalog.files[0].name):
        return None
    paths = (os.path.join(os.path.dirname(catalog.files[0].path), name) for name in _FILES)
    return next((path for path in paths if store.allows(path) and store.exists(path)), None)


def with_optimizer_beside(store: Store, catalog: Catalog) -> Catalog:
    """The weights do not depend on that file, so a problem with it only withholds the optimizer state."""
    if (path := optimizer_path(store, catalog)) is None:
        return catalog
    consulted = catalog.consulted
    try:
        consulted += (file := store.file(path),)
        return _attach(store, catalog, file)
    except UnknownOrder as error:
        reason = f"{path} cannot be given by parameter name, because {error}"
    except CkptsvcError as error:
        if error.code == "checkpoint_changed":
            raise
        reason = str(error).removesuffix(".")
    return replace(catalog, no_optimizer_reason=reason, consulted=consulted)


def _attach(store: Store, catalog: Catalog, file: File) -> Catalog:
    with store.reader() as reader:
        source = TorchFiles(reader).open(file)
        if not is_optimizer(source.root):
            raise fields.malformed(file, "the optimizer's state dict")
        optimizer = TorchOptimizer(source.root, file)
        tree = SavedTree(source, optimizer.by_name(optimizer.own_names or _infer_names(optimizer, catalog)))
        model = {name: Entry((name,), True) for name in catalog.parameters}
        index = NameIndex(model)
        states = OptimizerStates(dict(catalog.parameters), model, tree.tensor)
        for saved in split_off_optimizers(tree.entries.values(), tree.value)[0]:
            states.attach(saved, lambda name: model.get(index.find(name) or ""))
    if states.absent:
        raise UnknownOrder(f"the model beside it has no {some(states.absent, 3)}")
    if problem := states.problem or overwritten_state(states.parameters):
        raise UnknownOrder(problem)
    return replace(
        catalog,
        files=(*catalog.files, file),
        parameters={name: states.parameters[parameter.name] for name, parameter in catalog.parameters.items()},
        groups=tuple(states.groups),
        checksums={**catalog.checksums, **tree.checksums},
    )


def _infer_names(optimizer: TorchOptimizer, catalog: Catalog) -> list[list[str | None]]:
    if catalog.format != "torch":
        raise UnknownOrder("it was saved by position, and the order of this model's parameters is not known")
    return optimizer.names_among(
        {p.name: p.weight.shape for p in catalog.stored if may_be_trained(p.name, p.weight.dtype)}
    )
