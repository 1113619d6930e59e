"""A constant sparse matrix that multiplies batches of vectors."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from histforge.model.rates import MAX_TABLE_BYTES

# A sparse table pays if a dense one has so many entries, of which at most this share is filled.
_LEAST_ENTRIES = {"cpu": 2**15, "cuda": 2**22}
_MOST_FILLED = 0.25


def is_sparse(members: int, entries: int, filled: int, device: torch.device) -> bool:
    """Return whether to keep a table sparse. One that differs between members never is."""
    most = _MOST_FILLED * min(entries, MAX_TABLE_BYTES // 8)
    return members == 1 and entries >= _LEAST_ENTRIES[device.type] and 0 < filled <= most


@dataclass(frozen=True)
class SparseMatrix:
    """Compressed rows: the entries of row i are those from `starts[i]` to `starts[i + 1]`."""

    starts: Tensor
    columns: Tensor
    values: Tensor
    width: int

    @classmethod
    def of(
        cls,
        rows: NDArray[np.integer],
        columns: NDArray[np.integer],
        values: NDArray[np.float64],
        shape: tuple[int, int],
        device: torch.device,
    ) -> SparseMatrix:
        """Make the matrix from entries at distinct places, in any order."""
        starts = np.cumsum(np.bincount(rows + 1, minlength=shape[0] + 1))
        order = np.argsort(np.ravel_multi_index((rows, columns), shape))
        return cls(
            starts=torch.as_tensor(starts, dtype=torch.int32, device=device),
            columns=torch.as_tensor(columns[order], dtype=torch.int32, device=device),
            values=torch.as_tensor(values[order], device=device),
            width=shape[1],
        )

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def times(self, vectors: Tensor) -> Tensor:
        """Return the matrix times each row, shape (batch, row)."""
        if vectors.requires_grad:  # Torch's sparse products cannot be differentiated twice.
            terms = vectors.index_select(1, self.columns.clone()) * self.values.clone()
            rows = torch.repeat_interleave(self.starts.diff().long()).expand_as(terms)
            return terms.new_zeros(len(terms), len(self.starts) - 1).scatter_add(1, rows, terms)
        if vectors.shape[0] == 1:
            return torch.mv(self._tensor, vectors[0].contiguous()).unsqueeze(0)
        return torch.mm(self._tensor, vectors.T.contiguous()).T.contiguous()

    @cached_property
    def _tensor(self) -> Tensor:
        shape, parts = (len(self.starts) - 1, self.width), (self.starts, self.columns, self.values)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse")  # That they are in beta, and not checked.
            return torch.sparse_csr_tensor(*parts, shape, device=self.values.device)
