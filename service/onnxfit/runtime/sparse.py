"""Sparse gradients for embedding tables: only the rows that were looked up get one."""

from torch import Tensor

from onnxfit.runtime.rows import on_all_rows


class SparseTable:
    """Stands in for a weight that only Gather reads, for one forward pass.

    Autograd sees the rows that each lookup copied out, never the table, so the cost does not grow with its size.
    """

    def __init__(self, table: Tensor) -> None:
        self.table = table.detach()
        self.indices: list[Tensor] = []
        self.rows: list[Tensor] = []

    def look_up(self, indices: Tensor) -> Tensor:
        """Gather the rows at `indices`.

        Their copies are kept in `rows`, where the backward pass leaves the gradient.
        """
        rows = on_all_rows(self._copy_out, [indices.reshape(-1)], [0], 0)
        return rows.reshape(indices.shape + self.table.shape[1:])

    def _copy_out(self, indices: Tensor) -> Tensor:
        self.indices.append(indices.long())
        self.rows.append(self.table.index_select(0, indices).requires_grad_())
        return self.rows[-1]
