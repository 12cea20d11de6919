"""Which of the saved dicts is the model, and which optimizer belongs to it. A script may save any nested dict."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ...catalog.wrappers import NameIndex
from ...wording import some
from ..errors import DEFAULT_KEY, ambiguous_model, choices, unknown_key
from .metadata import Entry, Path, dotted
from .optimizer import SavedOptimizer

_MODEL_KEYS = ("model", "module", "state_dict", "model_state_dict", "model_state")
# Words in a dict's key which say that no optimizer updates it, or that one does.
_UNTRAINED = {"ema", "swa", "avg", "average", "averaged", "shadow", "teacher", "ref", "reference", "target", "best"}
_TRAINED = {"student", "policy", "actor", "online"}
_GENERIC = {"optimizer", "optimizers", "optim", "opt", "state", "dict"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_TOP_LEVEL_KEY = "."
_PAIRED_WITH = "+"  # the key `student+optimizer` says which optimizer is the student's


@dataclass(eq=False)
class StateDict:
    root: Path
    entries: dict[str, Entry]  # by name, relative to the root

    @property
    def key(self) -> str:
        return dotted(self.root) or _TOP_LEVEL_KEY

    @property
    def is_untrained(self) -> bool:
        return not _UNTRAINED.isdisjoint(_words(self.root))

    @cached_property
    def index(self) -> NameIndex:
        return NameIndex(self.entries)

    @cached_property
    def shapes(self) -> Counter[tuple[int, ...]]:
        return Counter(entry.shape for entry in self.entries.values() if entry.shape)

    def overlaps(self, other: StateDict) -> bool:
        depth = min(len(self.root), len(other.root))
        return self.root == other.root or (depth > 0 and self.root[:depth] == other.root[:depth])

    def find(self, name: str, shape: tuple[int, ...] | None = None) -> Entry | None:
        """The entry for an optimizer's parameter, whose name may start with this dict's key."""
        found = self.index.find(name) or self.index.find(name.removeprefix(f"{self.key}."))
        return self.entries[found] if found and shape in (None, self.entries[found].shape) else None


@dataclass
class Choice:
    """The entries that are read as the model, and the optimizers that may hold their state."""

    model: dict[str, Entry]
    key: str | None  # None if `model` is every dict, under full names
    keys: list[str]
    # Each with the dicts in which to look for its parameters.
    optimizers: list[tuple[SavedOptimizer, list[StateDict]]] = field(default_factory=list)
    optimizer_problem: str | None = None
    no_optimizer_reason: str | None = None


def choose(path: str, entries: Sequence[Entry], optimizers: Sequence[SavedOptimizer], key: str | None) -> Choice:
    """`entries` are all that belong to no optimizer."""
    by_root: dict[Path, dict[str, Entry]] = {}
    for entry in entries:
        if entry.shape is not None:
            by_root.setdefault(entry.path[:-1], {})[str(entry.path[-1])] = entry
    leaves = [StateDict(root, held) for root, held in by_root.items()]
    with_weights = [leaf for leaf in leaves if any(map(is_weight, leaf.entries.values()))]
    root = _default_root(path, leaves, optimizers) if key is None else None
    paired = None
    if key is not None:
        root, paired = _requested(path, key, leaves, optimizers)
    if root is None:
        model, dicts = StateDict((), {entry.name: entry for entry in entries}), leaves
    else:
        inside = (entry for entry in entries if entry.path[: len(root)] == root and (root or len(entry.path) == 1))
        model = StateDict(root, {dotted(entry.path[len(root) :]): entry for entry in inside})
        dicts = [model, *(leaf for leaf in leaves if not leaf.overlaps(model))]
    keys = [d.key for d in dicts if d is model or d in with_weights]
    choice = Choice(model.entries, None if root is None else model.key, keys)
    if paired:
        choice.optimizers = [(paired, [model])]
    else:
        _assign_optimizers(choice, model, dicts, optimizers)
    return choice


def is_weight(entry: Entry) -> bool:
    return bool(entry.shape and entry.dtype and entry.dtype.is_float)


def _requested(
    path: str, key: str, leaves: Sequence[StateDict], optimizers: Sequence[SavedOptimizer]
) -> tuple[Path | None, SavedOptimizer | None]:
    """A key is the dotted path of a dict, or any end of that path which no other dict has."""
    roots = {leaf.root[:depth] for leaf in leaves for depth in range(bool(leaf.root), len(leaf.root) + 1)}
    name, _, optimizer_name = key.rpartition(_PAIRED_WITH)
    paired = next((o for o in optimizers if name and (dotted(o.root) or _TOP_LEVEL_KEY) == optimizer_name), None)
    name = name if paired else key
    exact = [root for root in roots if (dotted(root) or _TOP_LEVEL_KEY) == name]
    matches = exact or [root for root in roots if dotted(root).endswith(f".{name}")]
    if len(matches) == 1:
        below = [leaf for leaf in leaves if leaf.root[: len(matches[0])] == matches[0]]
        # {"actor": {"model": ..., "optimizer": ...}} means its `model`.
        inner = [leaf.root for leaf in below if leaf.root[:-1] == matches[0] and leaf.root[-1:] != matches[0][-1:]]
        inner = [root for root in inner if root and root[-1] in _MODEL_KEYS]
        weights = [leaf.root for leaf in below if any(map(is_weight, leaf.entries.values()))]
        return (inner[0] if inner == weights and matches[0] and len(inner) == 1 else matches[0]), paired
    if not matches and name == DEFAULT_KEY and (root := _default_root(path, leaves, optimizers)) is not None:
        return root, paired
    raise unknown_key(path, key, (leaf.key for leaf in leaves if any(map(is_weight, leaf.entries.values()))))


def _default_root(path: str, leaves: Sequence[StateDict], optimizers: Sequence[SavedOptimizer]) -> Path | None:
    """The one dict that has the optimizers' parameters, or else the one with a usual key for a model.

    None if there are several and none of them stands out. Then all are read, under their full names.
    """
    trained = [leaf for leaf in leaves if any(leaf.index.find(name) for o in optimizers for name in o.states)]
    roots = [leaf.root for leaf in trained or leaves]
    prefixes = {root[: at + 1] for root in roots for at, key in enumerate(root) if key in _MODEL_KEYS}
    usual = [root for root in prefixes if any(leaf.root == root for leaf in leaves)] or list(prefixes)
    if len(trained) == 1 or len(leaves) == 1:
        root = (trained or leaves)[0].root
    elif len(usual) == 1:
        root = usual[0]
    else:
        at_the_top = sum(len(leaf.entries) for leaf in leaves if not leaf.root)
        return () if not usual and 2 * at_the_top > sum(len(leaf.entries) for leaf in leaves) else None
    chosen = next((leaf for leaf in leaves if leaf.root == root), None)
    if chosen is None:
        return root
    # Another dict with the same shapes may be the real model, under names that the optimizer does not use.
    rivals = [d for d in leaves if not (d.overlaps(chosen) or d.is_untrained) and chosen.shapes <= d.shapes]
    if chosen.is_untrained and len(rivals) == 1:
        return rivals[0].root
    if not chosen.is_untrained:
        rivals = [rival for rival in rivals if _has_usual_key(rival) and not _has_usual_key(chosen)]
    if rivals and chosen.shapes:
        raise ambiguous_model(path, [chosen.key, *(rival.key for rival in rivals)])
    return root


def _has_usual_key(state_dict: StateDict) -> bool:
    return any(key in _MODEL_KEYS for key in state_dict.root)


def _assign_optimizers(
    choice: Choice, model: StateDict, dicts: Sequence[StateDict], optimizers: Sequence[SavedOptimizer]
) -> None:
    owners = _owners(optimizers, dicts)
    is_everything = model not in dicts
    undecided = []
    for optimizer, candidates in owners.items():
        name = dotted(optimizer.root) or _TOP_LEVEL_KEY
        if len(candidates) > 1 and (is_everything or model in candidates):
            undecided += [(candidate.key, name) for candidate in candidates]
        elif not candidates or is_everything or model in candidates or _also_trains(optimizer, model, candidates[0]):
            # One optimizer may train several dicts. A copy of the first is not among them.
            first = candidates[0] if candidates else model
            further = [d for d in dicts if d is not first and not d.is_untrained and _also_trains(optimizer, d, first)]
            choice.optimizers.append((optimizer, [first, *further]))
        elif not choice.no_optimizer_reason:
            choice.no_optimizer_reason = (
                f"its {name!r} goes with {some(repr(c.key) for c in candidates)}, and not with {model.key!r}. "
                f"Read it with {choices(c.key for c in candidates)}"
            )
    if undecided:
        fitting = some(dict.fromkeys(repr(key) for key, _ in undecided))
        pairs = choices(f"{key}{_PAIRED_WITH}{name}" for key, name in undecided)
        choice.optimizer_problem = f"it fits {fitting} alike. Say whose it is with one of: {pairs}"


def _owners(optimizers: Sequence[SavedOptimizer], dicts: Sequence[StateDict]) -> dict[SavedOptimizer, list[StateDict]]:
    """The dicts that each optimizer may belong to."""
    owners = {optimizer: _best_fits(optimizer, dicts) for optimizer in optimizers}
    for _ in optimizers:  # a parameter has one optimizer, so each one that is decided may decide another
        for optimizer, candidates in owners.items():
            rivals = (o for o in optimizers if o is not optimizer and len(owners[o]) == 1 and len(candidates) > 1)
            taken = [owners[rival][0] for rival in rivals if _train_the_same(rival, optimizer, owners[rival][0])]
            owners[optimizer] = [owner for owner in candidates if owner not in taken] or candidates
    undecided = [optimizer for optimizer, candidates in owners.items() if len(candidates) > 1]
    if len(undecided) == 1:
        students = [owner for owner in owners[undecided[0]] if not _TRAINED.isdisjoint(_words(owner.root))]
        owners[undecided[0]] = students or owners[undecided[0]]
    return owners


def _best_fits(optimizer: SavedOptimizer, dicts: Sequence[StateDict]) -> list[StateDict]:
    """The dicts that have most of its parameters, by name and shape. Among those, the ones whose keys are like its."""
    found = {d: sum(d.find(name, shape) is not None for name, shape in optimizer.names.items()) for d in dicts}
    fitting = [d for d in dicts if found[d]]
    own_words = _words(optimizer.root) - _GENERIC
    scores = {
        d: (
            found[d],
            _shared_depth(d.root, optimizer.root),
            sum(any(word.startswith(own) for word in _words(d.root)) for own in own_words),  # `opt_d`, `discriminator`
        )
        for d in [d for d in fitting if not d.is_untrained] or fitting
    }
    return [d for d, score in scores.items() if score == max(scores.values())]


def _train_the_same(a: SavedOptimizer, b: SavedOptimizer, state_dict: StateDict) -> bool:
    first, second = ({entry.name for entry in map(state_dict.find, o.names) if entry} for o in (a, b))
    return not first.isdisjoint(second)


def _also_trains(optimizer: SavedOptimizer, other: StateDict, owner: StateDict) -> bool:
    names = optimizer.names.items()
    return not other.is_untrained and any(not owner.find(name) and other.find(name, shape) for name, shape in names)


def _words(path: Iterable[str | int]) -> set[str]:
    return {word.lower() for key in path for word in _WORD.findall(str(key))}


def _shared_depth(a: Path, b: Path) -> int:
    return next((depth for depth, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
