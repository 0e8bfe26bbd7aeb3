"""Hugging Face transformers' own Qwen2.5-VL functions, with our ops' arguments."""

import itertools
import types

import torch
import transformers
from packaging.version import Version
from transformers import Qwen2_5_VLTextConfig, vision_utils
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as modeling

SPATIAL = "get_rope_index_spatial"
INSTALLED_RULE = SPATIAL if Version(transformers.__version__) < Version("5.27") else "get_rope_index"

get_window_index = vision_utils.get_vision_window_index


def rope_indexer(spatial_merge_size, tokens_per_second):
    """`Qwen2_5_VLModel.get_rope_index`, on a stand-in that has a model's configuration and no weights."""
    vision = types.SimpleNamespace(spatial_merge_size=spatial_merge_size, tokens_per_second=tokens_per_second)
    model = types.SimpleNamespace(config=types.SimpleNamespace(vision_config=vision))
    model.get_vision_position_ids = types.MethodType(modeling.Qwen2_5_VLModel.get_vision_position_ids, model)
    return lambda kinds, *rest: modeling.Qwen2_5_VLModel.get_rope_index(model, kinds, kinds, *rest)


def by_the_rule_of(op, kinds, images, videos, seconds, mask, merge, tokens_per_second):
    """transformers' positions for each image, video and text token, with each placed as `op` should.

    So any release from 5.18 on serves for both rules.
    """
    grids = {1: iter(() if images is None else images), 2: iter(() if videos is None else videos)}
    durations = itertools.repeat(1) if seconds is None else iter(seconds)
    positions, deltas = torch.zeros(3, *kinds.shape, dtype=torch.int64), []
    for number, row in enumerate(kinds):
        kept = torch.ones_like(row).bool() if mask is None else mask[number].bool()
        start, parts = 0, []
        for kind, run in itertools.groupby(row[kept].tolist()):
            if kind:
                grid, interval = next(grids[kind]), tokens_per_second * next(durations) if kind == 2 else 1
                place = modeling.Qwen2_5_VLModel.get_vision_position_ids
                parts.append(place(None, start, grid, 1, merge, interval))
            else:
                parts.append(torch.arange(len(list(run))).expand(3, -1) + start)
            start = int(parts[-1][1 if op.name == SPATIAL else 0 :].max()) + 1
        positions[:, number, kept] = torch.cat(parts, 1)
        deltas.append([int(positions[:, number].max()) + 1 - int(kept.sum())])
    return positions, torch.tensor(deltas)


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
