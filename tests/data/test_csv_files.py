import numpy as np
import pandas as pd

from bagshift.data.csv_files import get_column_types, read_csv, write_csv


def test_csv_round_trip_is_exact(tmp_path):
    rng = np.random.default_rng(0)
    values = np.r_[rng.normal(size=497) * 10.0 ** rng.integers(-30, 30, 497), np.nan, np.inf, 0]
    table = pd.DataFrame({"id": "=A1", "float64": values, "float32": values.astype("f4"), "n": 3})
    write_csv(table, tmp_path / "a.csv")
    actual = read_csv(tmp_path / "a.csv", get_column_types(table))
    pd.testing.assert_frame_equal(actual, table, check_exact=True)
