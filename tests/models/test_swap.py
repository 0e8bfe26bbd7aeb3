"""Tiny Hugging Face models, built from a config, before and after a swap."""

import copy
import io
import pickle

import pytest
import torch
from torch.nn.utils import parametrize
from torch.testing import assert_close

import opbench
from opbench import ops
from opbench.errors import UsageError
from opbench.models import programs
from opbench.models.swapping import FAMILIES

transformers = pytest.importorskip("transformers")

TOKENS = torch.arange(14).view(2, 7)


def tiny(family="llama", **more):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 2, "vocab_size": 64, "head_dim": 8, "initializer_range": 0.3}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if family == "qwen2_moe":
        sizes |= {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "num_experts": 4}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes | more)
    )
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(weight, 1, 0.3)
    return model.eval()


def calls_of(model):
    with opbench.capture() as captured:
        model(TOKENS)
    return captured.frame.groupby("op")["count"].sum().to_dict()


def gradients(model):
    model.zero_grad()
    model(TOKENS, labels=TOKENS).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_tokens_and_gradients_stay(family):
    model = tiny(family)
    before = model(TOKENS).logits, programs.generate(model, TOKENS, 6), gradients(model)
    with opbench.swap(model) as swapped:
        assert not swapped.left_alone
        assert calls_of(model) == {"rmsnorm": 9 if family == "qwen3" else 5, "rope": 2, "silu_and_mul": 2}
        after = model(TOKENS).logits, programs.generate(model, TOKENS, 6), gradients(model)
    assert_close(after, before, rtol=1e-4, atol=1e-4)


def test_undo_restores_exactly_and_other_models_are_untouched():
    model, other = tiny(), tiny()

    def state():
        return [(type(module), dict(vars(module))) for module in model.modules()]

    logits, before, printed, keys = model(TOKENS).logits, state(), repr(model), list(model.state_dict())
    swapped = opbench.swap(model)
    assert (calls_of(other), repr(model), list(model.state_dict())) == ({}, printed, keys)
    with pytest.warns(UserWarning, match="swapped already"), opbench.swap(model) as again:
        assert not again.swapped
    assert calls_of(model)
    swapped.undo()
    swapped.undo()
    assert (state(), calls_of(model), swapped.swapped) == (before, {}, {})
    assert torch.equal(model(TOKENS).logits, logits)


def test_what_is_saved_or_copied_is_the_plain_model(tmp_path):
    model, file = tiny(), io.BytesIO()
    logits = model(TOKENS).logits
    with opbench.swap(model):
        model.save_pretrained(tmp_path)
        torch.save(model, file)
        assert b"opbench" not in pickle.dumps(model)
        copies = [copy.deepcopy(model), programs.load_model(str(tmp_path), None, "cpu")]
        copies.append(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
        assert all(torch.equal(each(TOKENS).logits, logits) and not calls_of(each) for each in copies)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_training_with_checkpoints_and_attention_outputs():
    model = tiny()
    model.set_attn_implementation("eager")
    model.gradient_checkpointing_enable()
    with opbench.swap(model):
        attentions, after = model(TOKENS, output_attentions=True).attentions, gradients(model.train())
    before = gradients(model)
    assert_close(
        (attentions, after),
        (model.eval()(TOKENS, output_attentions=True).attentions, before),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize(("dtype", "autocast"), [(torch.bfloat16, False), (torch.float32, True)])
def test_half_precision_keeps_every_dtype(dtype, autocast):
    model = tiny(initializer_range=0.05).to(dtype)

    def outputs():
        with torch.autocast("cpu", enabled=autocast):
            result = model(TOKENS, output_hidden_states=True)
        cache = next(value for value in result.values() if isinstance(value, transformers.Cache))
        return result.logits, result.hidden_states, cache.layers[0].keys

    before = outputs()
    with opbench.swap(model):
        assert_close(outputs(), before, rtol=0.05, atol=0.05)


def test_scaled_rope_and_padded_positions():
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}
    model, positions = tiny(rope_parameters=scaling), TOKENS * 31
    before = model(TOKENS, position_ids=positions).logits
    with opbench.swap(model, ops.rope):
        assert calls_of(model) == {"rope": 2}
        assert_close(model(TOKENS, position_ids=positions).logits, before, rtol=1e-4, atol=1e-4)


def test_what_is_unsupported_is_left_alone_and_reported():
    model = tiny(hidden_act="gelu")
    model.model.norm.forward = lambda x: x
    before = model(TOKENS).logits
    with pytest.warns(UserWarning, match="mlp and 1 more: its activation is GELU"):
        swapped = opbench.swap(model)
    assert swapped.left_alone["model.norm"] == "another library has replaced its forward"
    assert calls_of(model) == {"rmsnorm": 4, "rope": 2}
    assert_close(model(TOKENS).logits, before, rtol=1e-4, atol=1e-4)


def test_a_hook_on_the_activation_still_fires():
    model, fired = tiny(), []
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: fired.append(1))
    with pytest.warns(UserWarning, match="has hooks"), opbench.swap(model):
        assert (calls_of(model)["silu_and_mul"], fired) == (1, [1])


def test_code_that_computes_something_else_is_found_by_trial(monkeypatch):
    model, library = tiny(), transformers.models.llama.modeling_llama
    opbench.swap(model).undo()

    def other_norm(self, x):
        return torch.rms_norm(x, x.shape[-1:], 1 + self.weight, self.variance_epsilon)

    other_norm.__module__ = library.__name__
    monkeypatch.setattr(library.LlamaRMSNorm, "forward", other_norm)
    monkeypatch.setattr(library, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))
    with pytest.warns(UserWarning, match="something other than the op"):
        swapped = opbench.swap(model)
    assert set(swapped.swapped.values()) == {"silu_and_mul"}


def test_other_models_and_bad_arguments():
    with pytest.warns(UserWarning, match="GemmaRMSNorm is not"):
        assert not opbench.swap(tiny("gemma")).swapped
    with pytest.raises(UsageError, match="Linear has no module to swap"):
        opbench.swap(torch.nn.Linear(2, 2))
    with pytest.raises(UsageError, match="did you mean 'rope'"):
        opbench.swap(tiny(), "ropes")
    with pytest.raises(TypeError, match="not str"):
        opbench.swap("llama")


def test_undo_says_what_it_cannot_restore():
    model = tiny()
    swapped = opbench.swap(model)
    parametrize.register_parametrization(model.model.norm, "weight", torch.nn.Identity())
    with pytest.raises(RuntimeError, match=r"model\.norm stay swapped"):
        swapped.undo()
    parametrize.remove_parametrizations(model.model.norm, "weight")
    swapped.undo()
    assert not calls_of(model)


@pytest.mark.slow
def test_under_torch_compile():
    model = tiny().requires_grad_(False)
    before, compiled = model(TOKENS).logits, torch.compile(model, backend="aot_eager", fullgraph=True)
    with opbench.swap(model):
        assert_close(compiled(TOKENS).logits, before, rtol=1e-4, atol=1e-4)
        assert calls_of(compiled) == {"rmsnorm": 5, "rope": 2, "silu_and_mul": 2}
    assert not calls_of(compiled)
