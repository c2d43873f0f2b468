"""A model as one GGUF file, with its tokenizer and chat template, for llama.cpp.

llama.cpp differs from `transformers` in these ways. An export warns of all but the last.

- gpt-oss: it rounds the ends of YaRN's ramp, which shows most in long texts.
- gpt-oss and Mistral NeMo: it splits words at combining marks, as in Hindi.
- Llama 2 and Mistral: it adds a space before every text between special tokens, or before none.
  An export takes what suits the chat template.
- Qwen and Pythia: it doesn't normalize text to NFC.
- Pythia: it computes GELU in its tanh form.
"""

from zoo.pretrained.gguf.packing import FORMATS
from zoo.pretrained.gguf.writing import check, check_model, write

__all__ = ["FORMATS", "check", "check_model", "write"]
