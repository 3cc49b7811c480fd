"""Gives back the memory of weights that have been replaced by a converted copy."""

import ctypes
import mmap
import sys

import torch


def discard(tensor: torch.Tensor) -> None:
    """Its values are undefined afterwards.

    Dropping the tensor is not enough: a checkpoint's file is mapped as a whole, and every page
    that has been read stays resident for as long as any other weight is in use.
    """
    if sys.platform != "linux" or not (tensor.is_cpu and tensor.is_contiguous()):
        return
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    pages = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE
    if pages > 0:
        size = ctypes.c_size_t(pages * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)
