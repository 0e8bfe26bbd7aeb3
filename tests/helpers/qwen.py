"""Hugging Face transformers' own Qwen2.5-VL functions, with our ops' arguments."""

import types

import torch
from transformers import Qwen2_5_VLTextConfig, vision_utils
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as modeling

get_window_index = vision_utils.get_vision_window_index


def rope_indexer(spatial_merge_size, tokens_per_second):
    """`Qwen2_5_VLModel.get_rope_index`, on a stand-in that has a model's configuration and no weights."""
    vision = types.SimpleNamespace(spatial_merge_size=spatial_merge_size, tokens_per_second=tokens_per_second)
    model = types.SimpleNamespace(config=types.SimpleNamespace(vision_config=vision))
    model.get_vision_position_ids = types.MethodType(modeling.Qwen2_5_VLModel.get_vision_position_ids, model)
    return lambda kinds, *rest: modeling.Qwen2_5_VLModel.get_rope_index(model, kinds, kinds, *rest)


def vision_cos_and_sin(inv_freq, grid_thw, spatial_merge_size):
    rotary = modeling.Qwen2_5_VLVisionRotaryEmbedding(modeling.Qwen2_5_VLVisionConfig())
    rotary.inv_freq = inv_freq
    return rotary(inv_freq, vision_utils.get_vision_position_ids(grid_thw, spatial_merge_size))


def text_rotary(head_dim, mrope_section):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": mrope_section}
    config = Qwen2_5_VLTextConfig(hidden_size=head_dim, num_attention_heads=1, rope_parameters=rope)
    return modeling.Qwen2_5_VLRotaryEmbedding(config)


def m_rope(rotary, q, k, positions):
    rotated = modeling.apply_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), *rotary(q, positions))
    return tuple(torch.transpose(x, 1, 2) for x in rotated)
