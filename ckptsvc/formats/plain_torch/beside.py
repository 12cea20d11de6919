"""The optimizer.pt or optimizer.bin that the Hugging Face Trainer, Accelerate or a script saves beside a model."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace

from ...catalog import Catalog
from ...catalog.wrappers import NameIndex
from ...documents import parse_object
from ...errors import CkptsvcError
from ...storage import File, Store
from ...transforms.architectures import trainer_of
from ...transforms.architectures.translation import to_live, to_saved
from ...transforms.base import Config
from ...wording import some
from ..dcp.metadata import Entry
from ..dcp.optimizer import OptimizerStates, split_off_optimizers
from ..run_files import read_model_config
from ..torchfile import TorchFiles, fields
from ..torchfile.positions import UnknownOrder
from .order import infer_names
from .tree import SavedTree, TorchOptimizer, is_optimizer, overwritten_state


def with_optimizer_file(store: Store, catalog: Catalog, path: str) -> Catalog:
    """The weights do not depend on that file, so a problem with it only withholds the optimizer state."""
    consulted = catalog.consulted
    try:
        consulted += (file := store.file(path),)
        found = read_model_config(store, _config_folders(store, os.path.dirname(path)))
        consulted += found[:1] if found else ()
        return replace(_attach(store, catalog, file, found[1] if found else None), consulted=consulted)
    except UnknownOrder as error:
        reason = f"{path} cannot be given by parameter name, because {error}"
    except CkptsvcError as error:
        if error.code == "checkpoint_changed":
            raise
        reason = str(error).removesuffix(".")
    return replace(catalog, no_optimizer_reason=reason, consulted=consulted)


def _config_folders(store: Store, folder: str) -> Iterator[str]:
    """An adapter's config may name its base model by a folder."""
    yield folder
    with contextlib.suppress(CkptsvcError), store.reader() as reader:
        file = store.file(os.path.join(folder, "adapter_config.json"))
        base = parse_object(reader.read_document(file), file).get("base_model_name_or_path")
        if isinstance(base, str) and base.isprintable() and os.path.isabs(base):
            yield base


def _attach(store: Store, catalog: Catalog, file: File, config: Config | None) -> Catalog:
    """The optimizer has the live model's parameters, and the model's file may have other names and layouts."""
    with store.reader() as reader:
        source = TorchFiles(reader).open(file)
        if not is_optimizer(source.root):
            raise fields.malformed(file, "the optimizer's state dict")
        optimizer = TorchOptimizer(source.root, file)
        names, index = optimizer.own_names, NameIndex(catalog.parameters)
        has_own_names = names is not None and all(index.find(str(name)) for group in names for name in group)
        live = catalog if has_own_names or trainer_of(catalog, config) else to_live(catalog, config)
        tree = SavedTree(source, optimizer.by_name(names or infer_names(optimizer, live, config)))
        entries = {parameter.name: Entry((parameter.name,), True) for parameter in live.stored}
        index = NameIndex(live.parameters)

        def find(name: str) -> Entry | None:
            return entries[live.parameters[found].name] if (found := index.find(name)) else None

        states = OptimizerStates(dict(live.parameters), entries, tree.tensor)
        for saved in split_off_optimizers(tree.entries.values(), tree.value)[0]:
            states.attach(saved, find)
    if states.absent:
        raise UnknownOrder(f"the model beside it has no {some(states.absent, 3)}")
    if problem := states.problem or overwritten_state(states.parameters):
        raise UnknownOrder(problem)
    parameters = {name: states.parameters[parameter.name] for name, parameter in live.parameters.items()}
    trained = replace(live, parameters=parameters, groups=tuple(states.groups))
    if live is not catalog:
        trained = _in_names_of(catalog, trained, config)
    return replace(trained, files=(*catalog.files, file), checksums={**catalog.checksums, **tree.checksums})


def _in_names_of(catalog: Catalog, live: Catalog, config: Config | None) -> Catalog:
    """The catalog as it was read, with the states of its live form. Those of fused experts are split as they are."""
    renamed = {id(parameter.weight): parameter for parameter in live.stored}
    is_only_renamed = all(id(parameter.weight) in renamed for parameter in catalog.stored)
    rearranged = {} if is_only_renamed else to_saved(live, config).parameters
    stored = {}
    for own in catalog.stored:
        other = renamed.get(id(own.weight)) or rearranged.get(own.name)
        if other is None or other.weight.shape != own.weight.shape:
            raise UnknownOrder(f"it has the live model's layout, and it is not known which part belongs to {own.name}")
        stored[own.name] = replace(own, kind=other.kind, states=other.states, scalars=other.scalars, group=other.group)
    return replace(
        catalog,
        parameters={name: stored[parameter.name] for name, parameter in catalog.parameters.items()},
        groups=tuple(replace(group, order=()) for group in live.groups),
    )
