"""Find how each saved tensor was made from the live ones. Every element of the model is a different number."""

import itertools
import os
import re

import torch

from ckptsvc.transforms.architectures.names import numbers_of, template_of


def explain(observation, live, saved, config_path_of):
    """Fills in the observation's renames, conversions, dropped names and unexplained names."""
    names_by_start = {}
    for name, tensor in live.items():
        if tensor.numel():
            names_by_start.setdefault(tensor.reshape(-1)[0].item(), []).append(name)
    starts = torch.tensor(sorted(names_by_start), dtype=torch.float64)
    groups = []  # each a list of live names and the list of saved names that are made of them
    for name, tensor in sorted(saved.items(), key=lambda item: item[1].min().item() if item[1].numel() else 0):
        if not tensor.numel():
            continue
        tied = names_by_start.get(tensor.reshape(-1)[0].item())
        if tied and live[tied[0]].shape == tensor.shape and torch.equal(live[tied[0]], tensor):
            closest = max(tied, key=lambda other: len(os.path.commonprefix([other[::-1], name[::-1]])))  # noqa: RUF071
            observation.renames[name if name in tied else closest] = name
            continue
        owners = starts[torch.searchsorted(starts, tensor.reshape(-1), right=True) - 1].unique_consecutive().tolist()
        sources = [names_by_start[start][0] for start in dict.fromkeys(owners)]
        group = next((group for group in groups if set(group[0]) & set(sources)), None)
        if group is None:
            groups.append((sources, [name]))
        else:
            group[0].extend(source for source in sources if source not in group[0])
            group[1].append(name)
    for sources, names in _with_shared_expert_lists(groups):
        inputs, outputs = {name: live[name] for name in sources}, {name: saved[name] for name in names}
        conversion = _conversion(inputs, outputs, observation.settings, config_path_of(sources[0]))
        if conversion is None:
            observation.unexplained.append(sources[0])
        elif conversion not in observation.conversions:
            observation.conversions.append(conversion)
    written = {*observation.renames, *(name for sources, _ in groups for name in sources)}
    observation.dropped = {name for name, tensor in live.items() if tensor.numel() and name not in written}


def _with_shared_expert_lists(groups):
    """Two fused tensors can be saved into one numbered list of experts, one after the other."""
    merged = {}
    for at, (sources, names) in enumerate(groups):
        has_index = len(numbers_of(names[0])) > len(numbers_of(sources[0])) and len(names) > 2
        key = (template_of(names[0]), numbers_of(sources[0])) if has_index else at
        merged.setdefault(key, ([], []))
        merged[key][0].extend(sources)
        merged[key][1].extend(names)
    return merged.values()


def _conversion(inputs, outputs, settings, config_path):
    numbers = numbers_of(next(iter(inputs)))
    lists = {}  # the saved tensors by template, in order
    for name, tensor in outputs.items():
        template = template_of(name)
        if numbers_of(name) == numbers and len(outputs) > 2 and all(re.search(r"_[0-9]+\.", n) for n in outputs):
            template = re.sub(r"_[0-9]+\.(?=[^.]+$)", "_#.", template)
        lists.setdefault(template, []).append(tensor)
    if any(numbers_of(name)[: len(numbers)] != numbers for name in [*inputs, *outputs]):
        return None
    tensors, wanted = list(inputs.values()), list(lists.values())
    found = {"live": [template_of(name) for name in inputs], "saved": list(lists)}
    if next(iter(lists)).count("#") > len(numbers):
        steps = _list_steps(tensors, wanted, settings, config_path)
    else:
        steps = _steps(tensors, [tensor for (tensor,) in wanted], settings, config_path)
    return None if steps is None else found | {"steps": steps}


def _list_steps(tensors, wanted, settings, config_path):
    for dim in (1, 2) if tensors[0].ndim > 2 else ():
        pieces = [tensor.chunk(len(wanted), dim) for tensor in tensors]
        made = [[row for piece in column for row in piece] for column in zip(*pieces, strict=True)]
        if len(made) == len(wanted) and all(map(_equal, made, wanted)):
            return [["experts", dim]]
    for path, value in settings.items():
        is_count = path.startswith(config_path) and re.search("parts|shards", path) and value == len(wanted[0])
        if is_count and _equal(tensors[0].chunk(value), wanted[0]):
            return [["shards", path]]
    return None


def _steps(tensors, wanted, settings, config_path):
    """Tries every sequence of steps, the shortest first."""
    heads = [path for key in ("num_attention_heads", "num_heads") if (path := config_path + key) in settings]
    choices = (
        [None, *(["rotary", path, min(2, len(tensors))] for path in heads)],
        [["join", dim] for dim in range(tensors[0].ndim)] if len(tensors) > 1 else [None],
        [None, ["interleave", 0], ["interleave", 1]],
        [None, ["transpose", 0, 1], ["transpose", 1, 2]],
        [*(["chunk", dim] for dim in range(3)), ["pick", [[0, 3], [1, 2]]]] if len(wanted) > 1 else [None],
    )
    for steps in sorted(([step for step in steps if step] for steps in itertools.product(*choices)), key=len):
        made = tensors
        try:
            for step in steps:
                made = _apply(step, made, len(wanted), settings)
        except (RuntimeError, IndexError):
            continue
        if _equal(made, wanted):
            ratios = _ratios(tensors, settings, config_path)
            return [[*step, ratios(step[1])] if step[0] == "join" else step for step in steps]
    return None


def _apply(step, tensors, count, settings):
    match step:
        case ["rotary", heads, permuted]:
            moved = [t.unflatten(0, (settings[heads], 2, -1)).transpose(1, 2).flatten(0, 2) for t in tensors[:permuted]]
            return moved + tensors[permuted:]
        case ["join", dim]:
            return [torch.cat(tensors, dim)]
        case ["interleave", dim]:
            return [tensors[0].unflatten(dim, (2, -1)).transpose(dim, dim + 1).flatten(dim, dim + 1)]
        case ["transpose", first, second]:
            return [tensors[0].transpose(first, second)]
        case ["chunk", dim]:
            return list(tensors[0].chunk(count, dim))
        case ["pick", columns]:
            return [tensors[0][:, indices].flatten(0, 1) for indices in columns]


def _ratios(tensors, settings, config_path):
    """For a dimension, the ratio of the joined sizes as numbers or config paths, or None if it is not known."""
    query, key = (f"{config_path}num_{kind}_heads" for kind in ("attention", "key_value"))

    def along(dim):
        sizes = [tensor.shape[dim] for tensor in tensors]
        if len(set(sizes)) == 1:
            return [1] * len(sizes)
        is_qkv = len(sizes) == 3 and sizes[0] * settings.get(key, 0) == sizes[1] * settings.get(query, 1)
        return [query, key, key] if is_qkv and sizes[1] == sizes[2] else None

    return along


def _equal(made, wanted):
    return len(made) == len(wanted) and all(map(torch.equal, made, wanted))
