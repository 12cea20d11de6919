"""How parameters are sharded across ranks, and gathered again. `shard.py` defines the terms."""
