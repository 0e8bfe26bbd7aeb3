"""What `opbench capture` and the model notebook run: a user's script, or a Hugging Face model on a prompt."""

import copy
import runpy
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

from opbench.errors import UsageError, describe_error
from opbench.models.swapping import swap
from opbench.models.workload import Capture, capture


def of_script(path: Path, arguments: list[str]) -> Capture:
    """Capture the calls of a script, run in this process as `python` would. Its exceptions propagate."""
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    with capture() as captured:
        try:
            runpy.run_path(str(path.resolve()), run_name="__main__")
        except SystemExit as ending:
            if ending.code not in (None, 0):
                raise
    return captured


def of_generation(
    name: str, dtype: str | None, device: str, batch: int, tokens: int, new_tokens: int
) -> Capture:
    """Capture the calls of greedy generation after a prompt of `tokens` random tokens."""
    model = load_model(name, dtype, device)
    prompt = torch.randint(
        model.get_input_embeddings().num_embeddings,
        (batch, tokens),
        generator=torch.Generator().manual_seed(0),
    )
    with warnings.catch_warnings(action="ignore"):
        swapped = swap(model)
    print(swapped, file=sys.stderr)
    with swapped, capture() as captured:
        generate(model, prompt.to(device), new_tokens)
    return captured


def load_model(name: str, dtype: str | None, device: str) -> Any:
    """A causal language model, by its name on the hub or from a folder. No code of its own is run."""
    try:
        from transformers import AutoModelForCausalLM
    except ImportError:
        raise UsageError("a model by name needs transformers: pip install 'opbench[models]'") from None
    try:
        chosen = getattr(torch, dtype) if dtype else "auto"
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=chosen, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load the model {name}: {describe_error(error)}") from None
    return model.to(device).eval()


def tokenize(name: str, prompt: str, device: str) -> tuple[Any, torch.Tensor]:
    """The model's tokenizer, and `prompt` as a batch of one: a user's turn, if the model is for chat."""
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if is_chat := bool(tokenizer.chat_template):
        turns = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    encoded = tokenizer(prompt, add_special_tokens=not is_chat, return_tensors="pt")
    return tokenizer, encoded.input_ids.to(device)


def twin(model: torch.nn.Module) -> Any:
    """A plain copy on the same weights, so that a comparison of the two reads the same memory."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def generate(model: Any, prompt: torch.Tensor, new_tokens: int) -> torch.Tensor:
    """Exactly `new_tokens` greedy tokens for each row of `prompt`."""
    tokens = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=new_tokens,
        max_new_tokens=new_tokens,
        do_sample=False,
    )
    return tokens[:, prompt.shape[1] :]
