"""TensorFlow's sparse_apply_adagrad: train a lookup table, and hold the result against the formula in NumPy."""

import numpy as np
from _models import SEED, onnx_file, tensor, weights_of
from _service import service
from onnx import helper

TABLE_ROWS, ROWS_IN_USE, WIDTH = 100, 30, 8
EPOCHS, BATCHES, BATCH_SIZE = 4, 3, 20
RATE, FIRST_ACCUMULATOR = 0.5, 0.1
ADAGRAD = {"kind": "adagrad", "learning_rate": RATE, "initial_accumulator_value": FIRST_ACCUMULATOR, "eps": 0}
SPEC = {"losses": [{"kind": "mse"}], "epochs": EPOCHS, "batch_size": BATCH_SIZE, "shuffle": False}
CASES = [  # the table's type, the indices' type, update_slots
    (np.float16, np.int64, True),
    (np.float32, np.int64, True),
    (np.float64, np.int32, True),
    (np.float32, np.int32, False),
]


def by_formula(start: np.ndarray, ids: np.ndarray, target: np.ndarray, update_slots: bool) -> np.ndarray:
    """In double precision. Where a batch repeats an index, its gradients are summed first."""
    table, accumulator = start.astype(np.float64), np.full(start.shape, FIRST_ACCUMULATOR)
    for _ in range(EPOCHS):
        for batch, wanted in zip(np.split(ids, BATCHES), np.split(target, BATCHES), strict=True):
            by_example = 2 * (table[batch] - wanted) / wanted.size
            for row in np.unique(batch):
                gradient = by_example[batch == row].sum(axis=0)
                if update_slots:
                    accumulator[row] += gradient**2
                table[row] -= RATE * gradient / np.sqrt(accumulator[row])
    return table


def main() -> None:
    random, lines = np.random.default_rng(SEED), []
    with service() as client:
        for dtype, index_type, update_slots in CASES:
            start = random.uniform(-1, 1, (TABLE_ROWS, WIDTH)).astype(dtype)
            ids = random.integers(ROWS_IN_USE, size=BATCHES * BATCH_SIZE, dtype=index_type)
            target = random.uniform(-1, 1, (len(ids), WIDTH)).astype(dtype)
            lookup = helper.make_node("Gather", ["table", "id"], ["vector"])
            model = onnx_file([lookup], [tensor("id", index_type)], [tensor("vector", dtype, WIDTH)], {"table": start})
            optimizer = ADAGRAD | {"sparse": True, "update_slots": update_slots}
            fitted = client.fit(model, {"id": ids, "target": target}, optimizer=optimizer, **SPEC)

            table = weights_of(fitted.model)["table"]
            moved, error = abs(table - start).max(), abs(table - by_formula(start, ids, target, update_slots)).max()
            others = "unchanged" if np.array_equal(table[ROWS_IN_USE:], start[ROWS_IN_USE:]) else "changed"
            lines.append(f"{table.dtype!s:9}{ids.dtype!s:9}{update_slots!s:14}{moved:<14.3f}{error:<17.1e}{others}")

    print("\nPublished, for touched rows only: accum += g * g if update_slots; w -= rate * g / sqrt(accum)\n")
    print("table    indices  update_slots  largest move  off the formula  untouched rows", *lines, sep="\n")


if __name__ == "__main__":
    main()
