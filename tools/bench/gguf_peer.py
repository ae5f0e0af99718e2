"""What people do with the `gguf` package: decode every tensor, and save them as BF16.

    gguf_peer.py SOURCE.gguf OUTPUT.safetensors

It prints the seconds that it took, without the imports.
"""

import sys
import time

import gguf
import torch
from safetensors.torch import save_file


def main() -> None:
    start = time.perf_counter()
    tensors = {
        each.name: torch.from_numpy(gguf.dequantize(each.data, each.tensor_type)).bfloat16()
        for each in gguf.GGUFReader(sys.argv[1]).tensors
    }
    save_file(tensors, sys.argv[2], {"format": "pt"})
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
