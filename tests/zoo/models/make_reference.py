"""Writes reference/: tiny random models saved by transformers, with the logits that it gives.

They let the tests check our models where PyTorch isn't installed. To write them again:
python -m tests.zoo.models.make_reference
"""

import pathlib

import numpy as np
import safetensors.numpy

FOLDER = pathlib.Path(__file__).parent / "reference"
_SHAPE = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
_MLP = {"intermediate_size": 12, "max_position_embeddings": 12}
_LABELS = {"id2label": {0: "no", 1: "maybe", 2: "yes"}}
_ROTARY = {"rope_type": "default", "rope_theta": 50.0}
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
}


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


if __name__ == "__main__":
    import torch
    import transformers

    for name, (architecture, options) in MODELS.items():
        kind = getattr(transformers, architecture)
        model = kind(kind.config_class(**_SHAPE, **options, bos_token_id=0, eos_token_id=2))
        torch.manual_seed(0)
        for parameter in model.parameters():  # so that no bias is 0 and no scale is 1
            parameter.data.normal_(0, 0.5)
        model.save_pretrained(FOLDER / name)
        (FOLDER / name / "generation_config.json").unlink(missing_ok=True)
        expected = their_logits(model, inputs("bert" in name))
        safetensors.numpy.save_file(expected, FOLDER / name / "expected.safetensors")
