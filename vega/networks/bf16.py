"""Whether computing in bfloat16 pays."""

import torch


def has_bf16(device: torch.device) -> bool:
    """Tell whether a device computes in bfloat16 natively."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type != "mps" and bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
