"""Text to token ids and back."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


class ByteTokenizer:
    """UTF-8 bytes. The end of a document is a byte that UTF-8 never uses."""

    vocabulary = 256
    end_of_document = 0xFF

    def encode(self, text: str) -> NDArray[np.uint8]:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(t for t in tokens if t < self.end_of_document).decode(errors="replace")
