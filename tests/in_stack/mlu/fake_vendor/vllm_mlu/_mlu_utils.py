import os

import torch

USE_PAGED = os.environ.get("USE_PAGED", str(int("3" not in torch.mlu.get_device_name(0)))) == "1"


class BlockSizeInfo:
    BLOCK_SIZE = -1

    @classmethod
    def set_block_size(cls, size):
        if USE_PAGED and size not in (-1, 16):
            raise ValueError("the vendor refuses this size")
        cls.BLOCK_SIZE = size if size != -1 else 16 if USE_PAGED else 1024
