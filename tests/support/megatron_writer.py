"""Megatron checkpoints of any size and mesh, written from the format's rules with torch and with no code of ckptsvc."""

import argparse
import io
import itertools
import json
import pickle

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

STATES = ("param", "exp_avg", "exp_avg_sq")
DTYPES = (torch.bfloat16, torch.float32)
DEFAULTS = {
    "num_layers": 4,
    "hidden_size": 8,
    "ffn_hidden_size": 12,
    "num_attention_heads": 8,
    "num_query_groups": 4,
    "group_query_attention": True,
    "kv_channels": 2,
    "padded_vocab_size": 24,
    "vocab_size": 21,
    "max_position_embeddings": 16,
    "position_embedding_type": "rope",
    "rotary_base": 10000,
    "normalization": "RMSNorm",
    "layernorm_epsilon": 1e-5,
    "swiglu": True,
    "add_bias_linear": False,
    "qk_layernorm": False,
    "num_experts": None,
    "moe_router_topk": 2,
    "moe_grouped_gemm": False,
    "untie_embeddings_and_output_weights": True,
    "transformer_impl": "transformer_engine",
    "bf16": True,
    "use_distributed_optimizer": True,
}


class Run:
    """`truth` has the masters and moments under the live model's names, with layers and experts numbered globally."""

    def __init__(self, tp=1, pp=1, vpp=1, ep=1, bucket_size=10**12, seed=0, **args):
        self.tp, self.pp, self.vpp, self.ep, self.bucket_size = tp, pp, vpp, ep, bucket_size
        sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp, "expert_model_parallel_size": ep}
        self.args = argparse.Namespace(**(DEFAULTS | sizes | {"world_size": tp * pp * ep, "seed": seed} | args))
        generator = torch.Generator().manual_seed(seed)
        self.truth = {}
        for name in self.names(range(self.args.num_layers), range(self.args.num_experts or 0), True, True):
            shape = self.shape(name)
            # All norms round to the same 16-bit ones, as early in a real run, so only their order tells them apart.
            noise = torch.randn(shape, generator=generator)
            self.truth[name] = 1 + noise / 10**5 if len(shape) == 1 else noise
            self.truth |= {f"{name}::{state}": torch.rand(shape, generator=generator) for state in STATES[1:]}

    def names(self, layers, experts, is_first, is_last):
        args, is_local = self.args, self.args.transformer_impl == "local"
        yield from ["embedding.word_embeddings.weight"] * is_first
        for layer in layers:
            own = ["input_layernorm.weight"] * is_local + ["self_attention.linear_proj.weight"]
            own += ["self_attention.linear_qkv.layer_norm_weight"] * (not is_local)
            own += ["self_attention.linear_qkv.weight"]
            own += ["self_attention.q_layernorm.weight", "self_attention.k_layernorm.weight"] * args.qk_layernorm
            own += ["pre_mlp_layernorm.weight" if is_local or experts else "mlp.linear_fc1.layer_norm_weight"]
            own += ["mlp.router.weight"] if experts else ["mlp.linear_fc1.weight", "mlp.linear_fc2.weight"]
            pairs = sorted(itertools.product(experts, (1, 2)), key=lambda pair: pair[1] * args.moe_grouped_gemm)
            own += [f"mlp.experts.local_experts.{expert}.linear_fc{n}.weight" for expert, n in pairs]
            yield from (f"decoder.layers.{layer}.{name}" for name in own)
        yield from ["decoder.final_layernorm.weight"] * is_last
        yield from ["output_layer.weight"] * (is_last and args.untie_embeddings_and_output_weights)

    def shape(self, name):
        a = self.args
        return {
            "word_embeddings.weight": (a.padded_vocab_size, a.hidden_size),
            "output_layer.weight": (a.padded_vocab_size, a.hidden_size),
            "linear_proj.weight": (a.hidden_size, a.num_attention_heads * a.kv_channels),
            "linear_qkv.weight": ((a.num_attention_heads + 2 * a.num_query_groups) * a.kv_channels, a.hidden_size),
            "linear_fc1.weight": (2 * a.ffn_hidden_size, a.hidden_size),
            "linear_fc2.weight": (a.hidden_size, a.ffn_hidden_size),
            "router.weight": (a.num_experts, a.hidden_size),
            "q_layernorm.weight": (a.kv_channels,),
            "k_layernorm.weight": (a.kv_channels,),
        }.get(".".join(name.split(".")[-2:]), (a.hidden_size,))

    def blocks(self, name, rank, state="param"):
        """A tensor-parallel rank's blocks, each with its corner."""
        name = "embedding.word_embeddings.weight" if name not in self.truth else name  # the last stage's tied copy
        full = self.truth[name if state == "param" else f"{name}::{state}"]
        if full.dim() == 1 or "router" in name:
            return [((0,) * full.dim(), full)]
        if name.endswith(("proj.weight", "fc2.weight")):
            return [((0, rank * full.shape[1] // self.tp), full.chunk(self.tp, 1)[rank])]
        count = self.tp * (2 if "fc1" in name else 1)
        return [((at * len(full) // count, 0), full.chunk(count)[at]) for at in range(rank, count, self.tp)]

    def shard(self, name, rank, state="param"):
        return torch.cat([block for _, block in self.blocks(name, rank, state)])

    def ranks(self):
        """Each rank's place, and the names of each of its virtual stages."""
        per_chunk, per_rank = self.args.num_layers // (self.pp * self.vpp), (self.args.num_experts or 0) // self.ep
        for pp, ep, tp in itertools.product(range(self.pp), range(self.ep), range(self.tp)):
            chunks = []
            for at in range(pp, self.pp * self.vpp, self.pp):
                layers, experts = range(at * per_chunk, (at + 1) * per_chunk), range(ep * per_rank, (ep + 1) * per_rank)
                is_last = at == self.pp * self.vpp - 1
                chunks.append(list(self.names(layers, experts, at == 0, is_last)))
                chunks[-1] += ["output_layer.weight"] * (
                    is_last and self.pp > 1 and "output_layer.weight" not in self.truth
                )
            yield (pp, ep, tp), chunks

    def optimizers(self, chunks):
        """Whether each optimizer is the experts', and its names by virtual stage."""
        for of_experts in (False, True)[: 1 + (self.ep > 1)]:
            yield (
                of_experts,
                [[n for n in names if self.ep == 1 or (".experts." in n) == of_experts] for names in chunks],
            )

    def buckets(self, names, tp_rank):
        buckets = [[]]
        for name in reversed(names):
            if sum(self.shard(other, tp_rank).numel() for other in buckets[-1]) >= self.bucket_size:
                buckets.append([])
            buckets[-1].append(name)
        return [
            {state: _aligned([self.shard(n, tp_rank, state) for n in held]) for state in STATES} for held in buckets
        ]

    def gathered(self, chunks, tp_rank):
        buffers = (self.buckets(names, tp_rank) for names in chunks)
        joined = ({state: torch.cat([bucket[state] for bucket in held]) for state in STATES} for held in buffers)
        return {"buckets_coalesced": True, **{at: {DTYPES: states} for at, states in enumerate(joined)}}

    def write_torch_dist(self, run, layout="dp_reshardable", prefix="", singleton=False, with_args=True):
        """`layout` is dp_reshardable, dp_zero_gather_scatter, fully_reshardable, or None for no optimizer."""
        folder = _start(run)
        files = _DcpWriter(folder)
        for rank, ((pp, ep, tp), chunks) in enumerate(self.ranks()):
            kinds = [("", "param")] + [(f"optimizer.state.{s}.", s) for s in STATES if layout == "fully_reshardable"]
            for name, (before, state) in itertools.product(itertools.chain(*chunks), kinds):
                for at, (corner, block) in enumerate(self.blocks(name, tp, state) if name in self.truth else ()):
                    key, index, outer = self._stacked(name, singleton)
                    shape = self.shape(name)
                    if singleton and "fc1.weight" in name:
                        key, shape = key + ("_w", "_v")[at], (shape[0] // 2, shape[1])
                        corner = (corner[0] % shape[0], 0)
                    block = (block if before else block.bfloat16())[(None,) * len(index)]
                    files.add(rank, before + prefix + key, block, (*index, *corner), (*outer, *shape))
            for of_experts, held in self.optimizers(chunks) if layout and layout.startswith("dp_") else ():
                if of_experts or ep == 0:
                    chain = f"chained_{int(of_experts)}." * (self.ep > 1)
                    key = f"{chain}optimizer.distributed.dp_group_idx_{rank if of_experts else pp * self.tp + tp}"
                    files.add(rank, f"{key}.optimizer/shard_0_1", [{"param_groups": _groups(of_experts)}])
                    if layout == "dp_zero_gather_scatter":
                        files.add(rank, f"{key}.param_state/shard_0_1", [self.gathered(held, tp)])
                        continue
                    for buffer, names in enumerate(held):
                        for number, bucket in enumerate(self.buckets(names, tp)):
                            for state, flat in bucket.items():
                                own = f"{key}.gbuf_idx_{buffer}.dtype_{DTYPES}.bucket_idx_{number}.{state}"
                                files.add(rank, own, flat, (0,), flat.shape)
            files.add(rank, f"rng_state/shard_{pp}.{tp}_{self.pp}.{self.tp}", [0])
        files.close()
        groups = _groups(False) + _groups(True) * (self.ep > 1)
        common = {"optimizer": {"optimizer": {"param_groups": groups}}} if layout == "fully_reshardable" else {}
        torch.save(common | ({"args": self.args, "iteration": 3} if with_args else {}), folder / "common.pt")
        (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
        return folder

    def _stacked(self, name, singleton):
        """The key, and the index in and the sizes of the dimensions that stack layers and experts."""
        key = name.replace("input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight")
        if not self.args.num_experts:
            key = key.replace("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight")
        parts = key.replace("local_experts", "experts").split(".")
        index = [] if singleton else [int(part) for part in parts if part.isdecimal()]
        key = ".".join(part for part in parts if singleton or not part.isdecimal())
        return key, index, (self.args.num_layers, self.args.num_experts)[: len(index)]

    def write_legacy(self, run):
        step = _start(run)
        for rank, ((pp, ep, tp), chunks) in enumerate(self.ranks()):
            folder = step / (f"mp_rank_{tp:02d}" + f"_{pp:03d}" * (self.pp > 1) + f"_{ep:03d}" * (self.ep > 1))
            folder.mkdir()
            tree = {"args": argparse.Namespace(**vars(self.args), rank=rank), "iteration": 3}
            for at, names in enumerate(chunks):
                weights = {self._local_name(name): self.shard(name, tp).bfloat16() for name in names}
                tree["model" + str(at) * (self.vpp > 1)] = weights
            wrappers, gathered = [], []
            for of_experts, held in self.optimizers(chunks):
                wrappers.append({"optimizer": {"param_groups": _groups(of_experts)}})
                gathered.append(self.gathered(held, tp) if of_experts or ep == 0 else None)
                if not self.args.use_distributed_optimizer:
                    wrappers[-1] = self._by_position(list(itertools.chain(*held)), tp, of_experts)
            torch.save(tree | {"optimizer": wrappers if self.ep > 1 else wrappers[0]}, folder / "model_optim_rng.pt")
            if self.args.use_distributed_optimizer:
                torch.save(gathered if self.ep > 1 else gathered[0], folder / "distrib_optim.pt")
        return step

    def _local_name(self, name):
        parts = name.split(".")
        if name.startswith("decoder.layers."):
            parts[2] = str(int(parts[2]) % (self.args.num_layers // (self.pp * self.vpp)))
        if "local_experts" in parts:
            parts[6] = str(int(parts[6]) % (self.args.num_experts // self.ep))
            if self.args.moe_grouped_gemm:
                parts[5:] = parts[7], parts[8] + parts[6]
        return ".".join(parts)

    def _by_position(self, names, tp, of_experts):
        members = [[n for n in names if (self.shard(n, tp).dim() == 1) == bool(at)] for at in range(2 - of_experts)]
        ordered = list(itertools.chain(*members))
        groups = [
            g | {"params": [ordered.index(n) for n in held]}
            for g, held in zip(_groups(of_experts), members, strict=True)
        ]
        state = {at: {s: self.shard(name, tp, s) for s in STATES[1:]} for at, name in enumerate(ordered)}
        masters = [[self.shard(name, tp) for name in held] for held in members]
        return {"optimizer": {"state": state, "param_groups": groups}, "fp32_from_fp16_params": masters}


def _start(run):
    (run / "iter_0000003").mkdir(parents=True)
    (run / "latest_checkpointed_iteration.txt").write_text("3")
    return run / "iter_0000003"


def _groups(of_experts):
    shared = {"is_expert_parallel": of_experts, "lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-8, "step": 3}
    return [shared | {"wd_mult": factor, "weight_decay": factor / 10} for factor in (1.0, 0.0)[: 2 - of_experts]]


def _aligned(tensors):
    padded = [torch.cat([t.flatten(), torch.full((-t.numel() % 64,), 777.0)]) for t in tensors[:-1]]
    return torch.cat([*padded, tensors[-1].flatten()])


class _DcpWriter:
    def __init__(self, folder):
        self._folder, self._entries, self._storage = folder, {}, {}

    def add(self, rank, key, value, corner=None, shape=None):
        index = dcp.MetadataIndex(key, corner)
        if index in self._storage:  # a replica
            return
        torch.save(value if corner is None else value.clone(), data := io.BytesIO())
        with (self._folder / f"__{rank}_0.distcp").open("ab") as file:
            self._storage[index] = _StorageInfo(f"__{rank}_0.distcp", file.tell(), file.write(data.getbuffer()))
        if corner is None:
            self._entries[key] = dcp.BytesStorageMetadata()
        else:
            entry = dcp.TensorStorageMetadata(dcp.TensorProperties(value.dtype), torch.Size(shape), [])
            self._entries.setdefault(key, entry).chunks.append(
                dcp.ChunkStorageMetadata(torch.Size(corner), value.shape)
            )

    def close(self):
        (self._folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(self._entries, None, self._storage)))
