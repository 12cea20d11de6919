"""What `import deepspeed` finds after `runtime.replace_deepspeed()`. It replaces itself with the runtime's modules."""

from runtime.integrations.modules import register_modules

register_modules()
