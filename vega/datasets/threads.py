"""Limiting the cores that torch takes in one thread of several."""

from functools import cache

import torch
from threadpoolctl import ThreadpoolController


def use_one_core() -> None:
    """Keep the calling thread's torch operations from starting OpenMP threads of their own.

    Once there are more of those than cores, all of them sleep between operations instead of spinning. That halves the
    speed at which a small network trains. `torch.set_num_threads` will not do, since it acts on other threads too.
    """
    torch.get_num_threads()  # the first call in a thread sets its count, which would undo the limit
    _openmp().limit(limits=1)


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
