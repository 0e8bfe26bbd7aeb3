"""`scaled_fp8_quant` by vLLM's function of that name."""

from torch import Tensor

from opbench.ops.common.layout import as_matrix
from opbench.ops.quantised import vllm_install
from opbench.ops.quantised.operands import require_fp8_quant, unfit
from opbench.ops.quantised.vllm_tensors import dense, gpu_of, too_large

_NO_FLOOR = "vLLM puts no floor under a per-tensor scale"
DEVIATIONS = {
    "values.nan": "vLLM takes the peak and saturates with fmaxf and fminf, which drop NaN",
    "values.tiny": _NO_FLOOR,
    "values.zeros": f"{_NO_FLOOR}, so a tensor of zeros gets a scale of zero",
}
KERNEL = "scaled_fp8_quant"


def accepts(x: Tensor, scale: Tensor | None = None, per_token: bool = False) -> bool | str:
    if reason := unfit(require_fp8_quant, x, scale, per_token):
        return reason
    if not x.numel():
        return "vLLM takes no empty tensor"
    return (
        too_large(x.shape[:-1].numel(), x.shape[-1]) or vllm_install.cannot_call(KERNEL, gpu_of(x)[0]) or True
    )


def run(x: Tensor, scale: Tensor | None = None, per_token: bool = False) -> tuple[Tensor, Tensor]:
    # vLLM hands back the scale that it was given, and the op returns a new one.
    given = None if scale is None else scale.reshape(1).float().clone()
    out, used = vllm_install.call(
        KERNEL, input=dense(as_matrix(x)), scale=given, use_per_token_if_dynamic=bool(per_token)
    )
    return out.view(x.shape), used.view((*x.shape[:-1], 1) if per_token else 1)
