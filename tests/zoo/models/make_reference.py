"""Writes reference/: tiny random models saved by transformers, with the logits that it gives.

They let the tests check our models where PyTorch isn't installed. To write one again:
python -m tests.zoo.models.make_reference NAME
"""

import copy
import pathlib
import sys

import numpy as np
import safetensors.numpy

FOLDER = pathlib.Path(__file__).parent / "reference"
_SHAPE = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
_MLP = {"intermediate_size": 12, "max_position_embeddings": 12}
_LABELS = {"id2label": {0: "no", 1: "maybe", 2: "yes"}}
_ROTARY = {"rope_type": "default", "rope_theta": 50.0}
_GROUPED = {**_MLP, "num_key_value_heads": 2, "rms_norm_eps": 0.1, "rope_theta": 50.0}
_QWEN = {**_GROUPED, "use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
# A head of 12 has frequencies on both sides of these bounds, and between them.
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 5.0,
    "low_freq_factor": 0.5,
    "high_freq_factor": 1.5,
    "original_max_position_embeddings": 10,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 5.0,
    "original_max_position_embeddings": 10,
    "beta_fast": 1.25,
    "beta_slow": 0.25,
    "truncate": False,
    "attention_factor": 1.5,
}
_GRANITE = {
    **_GROUPED,
    "attention_multiplier": 0.3,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_MODERN = {
    **_MLP,
    "num_hidden_layers": 3,
    "global_attn_every_n_layers": 2,
    "local_attention": 4,
    "global_rope_theta": 50.0,
    "local_rope_theta": 5.0,
    "norm_eps": 0.1,
    **dict.fromkeys(["pad_token_id", "cls_token_id", "sep_token_id"], 1),
}
_QWEN3_5 = {
    **_GROUPED,
    "head_dim": 8,
    "partial_rotary_factor": 0.5,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 5,
    "linear_value_head_dim": 3,
    "linear_conv_kernel_dim": 3,
}
_QWEN3_5_MOE = {
    **{key: value for key, value in _QWEN3_5.items() if key != "intermediate_size"},
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 4,
    "shared_expert_intermediate_size": 10,
    "tie_word_embeddings": True,
}
_GEMMA4 = {
    **_MLP,
    "num_key_value_heads": 2,
    "rms_norm_eps": 0.1,
    "head_dim": 4,
    "global_head_dim": 8,
    "sliding_window": 3,
    "final_logit_softcapping": 2.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 5.0},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.5,
            "rope_theta": 50.0,
        },
    },
}
_ALTERNATING = ["sliding_attention", "full_attention"]
MODELS = {
    "gpt2": ("GPT2LMHeadModel", {"n_inner": 12, "n_positions": 12}),
    "gpt_neox": (
        "GPTNeoXForCausalLM",
        {**_MLP, "use_parallel_residual": False, "rotary_pct": 1.0, "rotary_emb_base": 50},
    ),
    "llama": ("LlamaForCausalLM", {**_MLP, "num_key_value_heads": 2, "rope_parameters": _ROTARY}),
    "bert": ("BertForPreTraining", _MLP),
    "bert_classifier": ("BertForSequenceClassification", {**_MLP, **_LABELS}),
    "roberta": ("RobertaForMaskedLM", _MLP),
    "roberta_classifier": ("RobertaForSequenceClassification", {**_MLP, **_LABELS}),
    "llama3": ("LlamaForCausalLM", {**_GROUPED, "head_dim": 12, "rope_scaling": _LLAMA3}),
    "qwen2": ("Qwen2ForCausalLM", {**_QWEN, "tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", {**_QWEN, "head_dim": 6}),
    "mistral": ("MistralForCausalLM", {**_GROUPED, "head_dim": 6, "sliding_window": 3}),
    "gemma3": (
        "Gemma3ForCausalLM",
        {
            **_GROUPED,
            "num_hidden_layers": 3,
            "head_dim": 6,
            "query_pre_attn_scalar": 3,
            "sliding_window": 3,
            "sliding_window_pattern": 2,
            "rope_local_base_freq": 5.0,
            "rope_scaling": {"rope_type": "linear", "factor": 3.0},
        },
    ),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        {
            **_GROUPED,
            "num_hidden_layers": 3,
            "head_dim": 12,
            "use_sliding_window": True,
            "sliding_window": 5,
            "rope_scaling": _YARN,
            "num_experts": 4,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 8,
            "norm_topk_prob": False,
            "mlp_only_layers": [0],
        },
    ),
    "granite": ("GraniteForCausalLM", _GRANITE),
    "granite_moe": (
        "GraniteMoeForCausalLM",
        {**_GRANITE, "num_local_experts": 4, "num_experts_per_tok": 3, "tie_word_embeddings": True},
    ),
    "qwen3_5": ("Qwen3_5ForCausalLM", _QWEN3_5),
    "qwen3_5_moe": ("Qwen3_5MoeForCausalLM", _QWEN3_5_MOE),
    "pythia": (
        "GPTNeoXForCausalLM",
        {**_MLP, "num_attention_heads": 2, "rotary_pct": 0.5, "rotary_emb_base": 50},
    ),
    "modernbert": ("ModernBertForMaskedLM", _MODERN),
    "modernbert_classifier": (
        "ModernBertForSequenceClassification",
        {**_MODERN, **_LABELS, "classifier_pooling": "mean"},
    ),
    "xlm_roberta": ("XLMRobertaForMaskedLM", {**_MLP, "tie_word_embeddings": False}),
    "gemma4": (  # as E2B
        "Gemma4ForCausalLM",
        {
            **_GEMMA4,
            "num_hidden_layers": 8,
            "layer_types": _ALTERNATING * 4,
            "num_kv_shared_layers": 4,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 4,
            "vocab_size_per_layer_input": 32,
        },
    ),
    "gemma4_moe": (  # as 26B-A4B
        "Gemma4ForCausalLM",
        {
            **_GEMMA4,
            "layer_types": _ALTERNATING,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 3,
            "moe_intermediate_size": 8,
        },
    ),
    "gpt_oss": (
        "GptOssForCausalLM",
        {
            **_GROUPED,
            "head_dim": 12,
            "sliding_window": 3,
            "num_local_experts": 4,
            "num_experts_per_tok": 3,
            "swiglu_limit": 7.0,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 20,
                "truncate": False,
            },
        },
    ),
}
# These are published with fused experts, which save_pretrained would write one by one.
FUSED = ("gemma4_moe", "gpt_oss", "qwen3_5_moe")


def settings(name):
    """A model's config as version 4 of transformers spells it. reference/ has version 5's."""
    return copy.deepcopy({**_SHAPE, **MODELS[name][1], "bos_token_id": 0, "eos_token_id": 2})


def at_text(logits, given):
    """Leaves out the logits at padding, which mean nothing."""
    logits = np.asarray(logits)
    return logits[given["mask"] > 0] if "mask" in given and logits.ndim == 3 else logits


def inputs(is_encoder):
    tokens = np.random.default_rng(0).integers(3, 32, (2, 8), np.int32)
    if not is_encoder:
        return {"tokens": tokens}
    mask = (np.arange(8) < np.array([[8], [5]])).astype(np.int32)
    return {
        "tokens": np.where(mask, tokens, 1),
        "mask": mask,
        "segments": mask * (np.arange(8) > 2),
    }


def their_logits(model, given):
    import torch  # noqa: PLC0415

    names = {"tokens": "input_ids", "mask": "attention_mask", "segments": "token_type_ids"}
    with torch.no_grad():
        output = model.eval()(**{names[k]: torch.tensor(v).long() for k, v in given.items()})
    if "prediction_logits" not in output:
        return {"logits": output.logits.float().numpy()}
    return {
        "logits": output.prediction_logits.float().numpy(),
        "next_sentence": output.seq_relationship_logits.float().numpy(),
    }


def randomize(model):
    """Draws all that a model saves, so that no bias is 0 and no scale is 1."""
    import torch  # noqa: PLC0415

    torch.manual_seed(0)
    saved = model.state_dict()
    buffers = [buffer for name, buffer in model.named_buffers() if name in saved]
    for tensor in (*model.parameters(), *buffers):
        tensor.data.normal_(0, 0.5)
    for name, tensor in saved.items():
        if name.endswith("gate_up_proj_bias"):
            tensor *= 10  # so that gpt-oss clamps some of its experts' values
        elif name.endswith("layer_scalar"):
            tensor.sigmoid_().add_(0.4)  # Near 0, it would hide the layers before it.
    return model


if __name__ == "__main__":
    import transformers

    for name in sys.argv[1:]:
        kind = getattr(transformers, MODELS[name][0])
        model = kind(kind.config_class(**settings(name)))
        randomize(model).save_pretrained(FOLDER / name, save_original_format=name not in FUSED)
        (FOLDER / name / "generation_config.json").unlink(missing_ok=True)
        expected = their_logits(model, inputs("bert" in name))
        safetensors.numpy.save_file(expected, FOLDER / name / "expected.safetensors")
