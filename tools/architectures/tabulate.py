"""Turn the observations of a model type into its line of the table."""

import itertools
import json
import re
from collections import Counter

import transformers

from ckptsvc.transforms.architectures import tables
from ckptsvc.transforms.architectures.names import numbers_of, template_of
from ckptsvc.transforms.architectures.order import in_registration_order

from .observe import source_of
from .renames import shortest_rules

_WITHOUT_TENSORS = re.compile(
    r"Drop|Identity|[ERGi]e?LU|Activation|Tanh|Sigmoid|Softmax|Pool[123]d|Pad|Rotary|Loss|Flatten"
)


def tabulate(model_type, observed):
    classes = {name: _entry(name, observations) for name, observations in observed.items()}
    table = {"model_type": model_type, "shared": [], "classes": classes, "unobserved": _unobserved(observed)}
    for architecture, (name, observations) in zip(tables.parse(table), observed.items(), strict=True):
        for observation in observations:
            names = [name for name in observation.shapes if name not in observation.buffers]
            has_tied_layers = any(numbers_of(name) for tied in observation.ties for name in tied)
            if has_tied_layers or in_registration_order(reversed(names), architecture) != names:
                classes[name]["is_ordered"] = False
    return _with_shared_values(table)


def _entry(class_name, observations):
    first, flags = observations[0], _flags(observations)
    renames, unexplained = shortest_rules({old: new for o in observations for old, new in o.renames.items()})
    conversions = {}
    for conversion in (conversion for o in observations for conversion in o.conversions):
        known = conversions.setdefault(tuple(conversion["live"]), conversion)
        if known != conversion:
            unexplained.append(conversion["live"][0])
    lists = tuple(f"{template}." for template, _ in _lengths(observations))
    unexplained += (old for old, *_ in renames if numbers_of(old.partition("#")[0]) and old.startswith(lists))
    entry = {
        "tensors": _tree([_nested(observation, flags) for observation in observations]),
        "base_prefix": first.base_prefix,
        "renames": renames,
        "conversions": [list(conversion.values()) for conversion in conversions.values()],
        "ties": _ties(observations),
        "lengths": _lengths(observations),
        "sizes": _sizes(observations),
        "ignored": sorted({pattern for observation in observations for pattern in observation.ignored}),
        "sub_models": first.sub_models,
        "generates": getattr(transformers, class_name).can_generate(),
        "unexplained": sorted({*unexplained, *(name for o in observations for name in o.unexplained)})[:3],
    }
    return {key: value for key, value in entry.items() if value}


def _unobserved(observed):
    """Names of modules and parameters that the model's code can create, but that no tried config has."""
    names = (name for found in observed.values() for observation in found for name in observation.shapes)
    seen = {part for name in names for part in name.split(".")}
    source = "".join({source_of(getattr(transformers, class_name).__module__) for class_name in observed})
    created = re.findall(r"self\.(\w+) = \(?\s*(?:nn\.)?([A-Z]\w+)\(", source)
    return sorted({name for name, kind in created if name not in seen and not _WITHOUT_TENSORS.search(kind)})


def _flags(observations):
    """The flags of each template."""
    flags = {}
    for o in observations:
        tied = {name for names in o.ties for name in names}
        for flag, names in (
            (tables.BUFFER, o.buffers),
            (tables.NOT_SAVED, o.dropped - tied),
            (tables.TIED, o.dropped & tied),
            *(
                (flag, [n for n, dtypes in o.fp32.items() if dtype in dtypes])
                for dtype, flag in tables.FP32_UNDER.items()
            ),
        ):
            for name in names:
                flags.setdefault(template_of(name), set()).add(flag)
    persistent = {template_of(name) for o in observations for name in o.shapes}
    for template in {template_of(name) for o in observations for name in o.non_persistent} - persistent:
        flags[template] = {tables.NOT_SAVED}
    return {template: "".join(sorted(found)) for template, found in flags.items()}


def _nested(observation, flags):
    tree = {}
    non_persistent = (
        name for name in observation.non_persistent if tables.NOT_SAVED in flags.get(template_of(name), "")
    )
    for name in [*observation.shapes, *sorted(non_persistent)]:
        *modules, last = name.split(".")
        branch = tree
        for part in modules:
            branch = branch.setdefault(part, {})
        branch[last] = flags.get(template_of(name), "")
    return tree


def _tree(instances):
    """One tree for every instance of a module: those of all layers, in all variants of the config."""
    if not all(isinstance(instance, dict) for instance in instances):
        return next(instance for instance in instances if isinstance(instance, str))
    order, children = [], {}
    for instance in instances:
        position = 0
        for key, child in instance.items():
            part = template_of(key)
            if part not in order:
                order.insert(position, part)
            position = order.index(part) + 1
            children.setdefault(part, []).append(child)
    parts = [set(map(template_of, instance)) for instance in instances]
    groups, tree = {(True,) * len(instances): 0}, {}
    for part in order:
        presence = tuple(part in held for held in parts)
        complement = tuple(not present for present in presence)
        group = groups.setdefault(presence, -groups[complement] if complement in groups else len(groups))
        tree[f"{part}?{group}" if group else part] = _tree(children[part])
    return tree


def _ties(observations):
    """Only ties between names without numbers. Others are kept where the checkpoint records them."""
    first, ties = observations[0], {}
    for o in (o for o in observations if o.saved):
        for names in o.ties:
            kept = next((name for name in names if name not in o.dropped), None)
            for alias in (name for name in names if name in o.dropped and kept and not numbers_of(f"{name}.{kept}")):
                ties.setdefault(alias, kept)

    def is_tied(o, alias, kept):
        return any(alias in names and kept in names for names in o.ties)

    found = []
    for alias, kept in ties.items():
        default = is_tied(first, alias, kept)
        others = (o for o in observations[1:] if is_tied(o, alias, kept) != default and {alias, kept} <= {*o.shapes})
        switches = [o.changed[0] for o in others if o.changed[1] is default]
        found.append(
            [alias, kept, min(switches, key=lambda path: ("tie" not in path, len(path)), default=None), default]
        )
    return found


def _list_lengths(observation):
    """By template, the lengths of the lists of modules that are numbered from 0 without a gap."""
    indices = {}
    for name in observation.shapes:
        for match in re.finditer(r"\.([0-9]+)\.", name):
            indices.setdefault(name[: match.start()], set()).add(int(match[1]))
    lengths = {}
    for name, found in indices.items():
        lengths.setdefault(template_of(name), set()).add(len(found) if max(found) < len(found) else None)
    return lengths


def _lengths(observations):
    """The lists whose length changes with a setting, and equals it in every variant."""
    lengths = [_list_lengths(observation) for observation in observations]
    found = {}
    for observation, own in zip(observations[1:], lengths[1:], strict=True):
        path, old, new = observation.changed
        for template in (template for template in own if type(old) is int and new and own[template] == {new}):
            pairs = zip(observations, lengths, strict=True)
            if all(other.get(template, {o.settings[path]}) == {o.settings[path]} for o, other in pairs):
                found.setdefault(template, path)
    return list(found.items())


def _sizes(observations):
    """For the vocabulary, the width, the experts and the labels, a tensor that has that size in every variant."""

    def size_in(observation, path):
        value = observation.settings[path]
        return len(value) if isinstance(value, dict) else value

    def fits(observation, path, template, dim):
        shapes = [shape for name, shape in observation.shapes.items() if template_of(name) == template]
        return all(shape[dim : dim + 1] == (size_in(observation, path),) for shape in shapes)

    first, found = observations[0], {}
    for observation in observations[1:]:
        path = observation.changed[0]
        if path in found or not re.search(r"(^|\.)(vocab_size|hidden_size|d_model|n_embd|id2label)$|experts$", path):
            continue
        changed = (name for name, shape in first.shapes.items() if observation.shapes.get(name, shape) != shape)
        for name, dim in itertools.product(changed, range(2)):
            if all(fits(other, path, template_of(name), dim) for other in observations):
                found[path] = [path, template_of(name), dim]
                break
    return list(found.values())


def _with_shared_values(table):
    def count(value):
        text = json.dumps(value)
        counts[text] += 1
        if isinstance(value, dict) and counts[text] == 1:
            for child in value.values():
                count(child)

    def shared(value):
        text = json.dumps(value)
        inner = {key: shared(child) for key, child in value.items()} if isinstance(value, dict) else value
        if counts[text] < 2 or len(text) < 40 or isinstance(value, str):
            return inner
        if text not in indices:
            indices[text] = len(table["shared"])
            table["shared"].append(inner)
        return indices[text]

    counts, indices = Counter(), {}
    for entry in table["classes"].values():
        for value in entry.values():
            count(value)
    classes = {name: {key: shared(value) for key, value in entry.items()} for name, entry in table["classes"].items()}
    return table | {"classes": classes}
