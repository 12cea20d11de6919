"""The training step on a sharded model: gradient reduction, loss scaling and the optimizer update."""
