"""The baseline against an independent implementation: transformers' D-FINE, with our weights."""

import json
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from xrayprep_detector.models import PRESETS, build_model
from xrayprep_detector.models.boxes import cxcywh_to_xyxy

D_FINE_S = Path(__file__).parents[3] / "benchmarks/dfine-s.json"

# Applied in order, these turn our names into theirs.
RENAMES = [
    (r"^backbone.stem.first", "backbone.stem.stem1"),
    (r"^backbone.stem.narrow", "backbone.stem.stem2a"),
    (r"^backbone.stem.widen", "backbone.stem.stem2b"),
    (r"^backbone.stem.reduce", "backbone.stem.stem3"),
    (r"^backbone.stem.out", "backbone.stem.stem4"),
    (r"^backbone.stem", "backbone.model.embedder"),
    (r"stages.([123]).0\.", r"stages.\1.downsample."),
    (r"stages.(\d).(\d)", lambda m: f"stages.{m[1]}.blocks.{max(0, int(m[2]) - 1)}"),
    (r"^backbone.stages", "backbone.model.encoder.stages"),
    (r"chain.(\d).(\d)", lambda m: f"chain.{m[1]}.conv{int(m[2]) + 1}"),
    (r"\.chain\.", ".layers."),
    (r"\.gather\.", ".aggregation."),
    (r"^(backbone.*)\.conv\.", r"\1.convolution."),
    (r"^(backbone.*)\.norm\.", r"\1.normalization."),
    (r"activation.gain", "lab.scale"),
    (r"activation.bias", "lab.bias"),
    (r"^encoder.project.(\d).conv", r"encoder_input_proj.\1.0"),
    (r"^encoder.project.(\d).norm", r"encoder_input_proj.\1.1"),
    (r"aifi.feedforward.(\d)", lambda m: f"aifi.feedforward.layers.{int(m[1]) // 2}"),
    (r"aifi", "aifi.0.layers.0"),
    (r"attention_norm", "self_attn_layer_norm"),
    (r"feedforward_norm", "final_layer_norm"),
    (r"feedforward", "mlp"),
    (r"attention.value", "self_attn.v_proj"),
    (r"attention.out", "self_attn.o_proj"),
    (r"neck.lateral", "lateral_convs"),
    (r"neck.shrink.(\d).(\d)", lambda m: f"downsample_convs.{m[1]}.conv{int(m[2]) + 1}"),
    (r"neck.top_down", "fpn_blocks"),
    (r"neck.bottom_up", "pan_blocks"),
    (r"first.out", "conv2"),
    (r"second.out", "conv3"),
    (r"\.first\.", ".csp_rep1."),
    (r"\.second\.", ".csp_rep2."),
    (r"\.(mix|deep.0)\.", ".conv1."),
    (r"\.shallow\.", ".conv2."),
    (r"deep.1.wide", "bottlenecks.0.conv1"),
    (r"deep.1.point", "bottlenecks.0.conv2"),
    (r"(_blocks.\d).out", r"\1.conv4"),
    (r"selection.project", "enc_output.0"),
    (r"selection.norm", "enc_output.1"),
    (r"selection.classify", "enc_score_head"),
    (r"selection.locate", "enc_bbox_head"),
    (r"noised_labels", "denoising_class_embed"),
    (r"decoder.position", "decoder.query_pos_head"),
    (r"decoder.locate", "decoder.pre_bbox_head"),
    (r"look.offsets", "encoder_attn.sampling_offsets"),
    (r"look.weights", "encoder_attn.attention_weights"),
    (r"gate.layers.0", "gateway.gate"),
    (r"gate_norm", "gateway.norm"),
    (r"layers.(\d).classify", r"class_embed.\1"),
    (r"layers.(\d).refine", r"bbox_embed.\1"),
    (r"layers.(\d).quality", r"lqe_layers.\1.reg_conf"),
]


def reference_with_weights_of(ours):
    transformers = pytest.importorskip("transformers")
    config = transformers.DFineConfig(
        **json.loads(D_FINE_S.read_bytes()),
        decoder_activation_function="silu",
        num_labels=ours.classes,
    )
    theirs = transformers.DFineForObjectDetection(config).eval()
    for name, module in theirs.named_modules():
        if "backbone" not in name and isinstance(getattr(module, "act", None), nn.ReLU):
            module.act = nn.SiLU()
    for head in (theirs.model.enc_bbox_head, theirs.model.decoder.query_pos_head):
        for layer in head.layers[:-1]:  # These call ReLU as a function, so go round it.
            layer.register_forward_hook(lambda _, __, out: nn.functional.silu(out) + 1)
        for layer in head.layers[1:]:
            layer.register_forward_pre_hook(lambda _, given: given[0] - 1)

    weights = {}
    for name, value in ours.state_dict().items():
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        if "query_key" in name:
            for part, half in zip("qk", value.chunk(2), strict=True):
                weights[name.replace("attention.query_key", f"self_attn.{part}_proj")] = half
        else:
            weights[name] = value.view(1) if ".lab." in name else value
    missing, unexpected = theirs.model.load_state_dict(weights, strict=False)
    assert not unexpected
    assert all(re.search(r"(reg_scale|\.up|num_points_scale)$", name) for name in missing)
    return theirs


@torch.no_grad()
def test_deim_s_predicts_what_d_fine_does(randomise):
    ours = randomise(build_model(PRESETS["deim-s"], 3))
    images = torch.rand(2, 3, 256, 256)  # At this size no anchor is invalid.
    for module in ours.modules():  # Fitted statistics keep the signal alive through every layer.
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    ours.predict(images)

    found = ours.eval().predict(images)
    wanted = reference_with_weights_of(ours)(pixel_values=images)

    scores = wanted.logits.sigmoid()
    torch.testing.assert_close(found.scores, scores.flatten(1).topk(300).values, rtol=1e-3, atol=0)
    # Nearly equal scores may swap places, so each detection looks for its own counterpart.
    corners = cxcywh_to_xyxy(wanted.pred_boxes).clamp(0, 1)
    distance, query = (found.boxes[:, :, None] - corners[:, None]).abs().amax(-1).min(-1)
    assert distance.max() < 1e-4
    assert found.boxes.std(1).min() > 0.05
    own_scores = scores[torch.arange(2)[:, None], query, found.labels]
    torch.testing.assert_close(found.scores, own_scores, rtol=1e-3, atol=0)
