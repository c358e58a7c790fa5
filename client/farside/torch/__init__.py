"""PyTorch on workers. Importing this registers the torch device type `farside`; see docs/pytorch.md."""

from __future__ import annotations

from farside.torch import private  # first, since it refuses a torch that will not do

# isort: split
from farside.torch import device_module, optimizers, registration
from farside.torch.crossing import from_tensor, to_tensor
from farside.torch.device_module import synchronize
from farside.torch.places import use

__all__ = ["from_tensor", "synchronize", "to_tensor", "use"]

private.register_device(device_module)
registration.register_kernels()
registration.register_constructors()
optimizers.watch_steps()
