"""torch's functions over nested containers."""

from opbench._compat import private

pytree = private("torch.utils._pytree", "an op with tensors inside containers")
