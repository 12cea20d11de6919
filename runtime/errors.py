"""The errors that the runtime raises on purpose."""


class ConfigError(ValueError):
    """The config, or an argument of `initialize`, asks for something wrong or unsupported."""


class PhaseError(RuntimeError, ValueError):
    """A method was called at the wrong point of the training step, such as `step` before `backward`.

    It is also a `ValueError`, which is what scripts written for DeepSpeed catch.
    """


class PartitionedParameterError(RuntimeError):
    """The values of a stage 3 parameter were needed, and could not be gathered from the other ranks."""


class CheckpointError(RuntimeError):
    """A save or a load failed on at least one rank. It is raised on every rank."""
