import h5py
import numpy as np
import pytest


@pytest.fixture
def write_h5(tmp_path):
    """Return a function that writes datasets and attributes to an HDF5 file in `tmp_path`."""

    def write_file(name, *, rows_per_chunk=None, root=None, on_coords=None, **datasets):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(path, "w") as file:
            file.attrs.update(root or {})
            for key, data in datasets.items():
                row_shape = np.shape(data)[1:]
                chunk_options = {
                    "chunks": (rows_per_chunk, *row_shape),
                    "maxshape": (None, *row_shape),
                }
                file.create_dataset(key, data=data, **(chunk_options if rows_per_chunk else {}))
            if on_coords:
                file["coords"].attrs.update(on_coords)
        return path

    return write_file


@pytest.fixture
def empty_files(tmp_path):
    """Return a function that creates zero-byte feature files, which loading must not open."""

    def create_files(*slide_ids, subdirectory="features"):
        (tmp_path / subdirectory).mkdir(parents=True, exist_ok=True)
        for slide_id in slide_ids:
            (tmp_path / subdirectory / f"{slide_id}.h5").touch()
        return tmp_path / subdirectory

    return create_files


@pytest.fixture
def write_table(tmp_path):
    """Return a function that writes UTF-8 text to a file in `tmp_path`."""

    def write_file(text, name="labels.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write_file
