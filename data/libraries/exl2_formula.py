"""EXL2 from the format's formula, in numpy: exllamav2 runs only on a GPU.

The expected values come from the codes before they are packed, so nothing here unpacks.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from .sample import Sample


def pack_rows(fields: NDArray[np.int64], bits: int) -> NDArray[np.int32]:
    """Each row as a stream of `bits`-wide fields, lowest bit first."""
    stream = (fields[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(len(fields), -1)
    return np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(np.int32)


def exl2_head(vocabulary: int, groups: Sequence[tuple[int, int]]) -> Sample:
    """A random `lm_head`, padded to 32 outputs, with groups of (bits, inputs)."""
    random = np.random.default_rng(vocabulary)
    padded = -(-vocabulary // 32) * 32
    scale_codes = random.integers(0, 16, (len(groups), padded))
    # Wide groups get maxima so small that dividing by 256 gives an F16 subnormal.
    maxima = np.array([random.uniform(0.2, 0.6) / 2**bits for bits, _ in groups], np.float16)
    units = (maxima.astype(np.float32) / 256).astype(np.float16).astype(np.float32)
    scales = ((scale_codes + 1) ** 2 * units[:, None]).astype(np.float16).astype(np.float32)

    words: list[NDArray[np.int32]] = []
    values, table = [], []
    for (bits, inputs), scale in zip(groups, scales, strict=True):
        codes = random.integers(0, 2**bits, (padded, inputs))
        table += [bits, sum(map(len, words))]
        words.append(pack_rows(codes, bits).T)
        values.append((codes - 2 ** (bits - 1)).astype(np.float32) * scale[:, None])

    in_packed_order = np.concatenate(values, axis=1).astype(np.float16)
    positions = random.permutation(in_packed_order.shape[1])
    stored = {
        "q_weight": np.concatenate(words),
        "q_groups": np.array(table, np.int16),
        "q_scale": pack_rows(scale_codes, 4),
        "q_scale_max": maxima,
        "q_invperm": positions.astype(np.int32),
    }
    return Sample(
        {name: torch.tensor(array) for name, array in stored.items()},
        {"weight": torch.tensor(in_packed_order[:vocabulary, positions])},
        {"quant_method": "exl2"},
        module="lm_head",
        config={"model_type": "llama", "vocab_size": vocabulary},
    )
