"""The grids that the explorer draws, against plain arithmetic on the coordinates."""

import io

import factories
import numpy as np
import pytest
from PIL import Image
from report.factories import FAST_SETTINGS

import bagshift
from bagshift import Bag, Cohort
from bagshift.analyses.slide_maps import build_slide_map
from bagshift.data.tissue_grid import MAX_GRID_SIDE, TissueGrid, unpack_bits


def get_layer_cells(row, layer):
    """Return the (column, row) of each cell that is set in `layer`."""
    grid = TissueGrid.from_row(row)
    return {
        tuple(cell) for cell in np.argwhere(grid.tissue)[unpack_bits(row[layer], grid.size), ::-1]
    }


@pytest.mark.parametrize("patches", [1, 60, 20_000])
def test_a_layer_covers_the_cells_of_its_patches(patches):
    bag = factories.make_grid_bag(patches=patches)
    selected = np.random.default_rng(0).permutation(patches)[:50]
    row = build_slide_map(bag, {"some": selected})
    cells = (bag.coords - bag.coords.min(axis=0)) // (256 * row["patches_a_cell"])
    assert get_layer_cells(row, "some") == set(map(tuple, cells[selected]))
    assert row["patches_a_cell"] == (2 if patches > 6000 else 1)


def test_far_apart_patches_keep_the_grid_small():
    bag = Bag("far", np.ones((2, 4)), [[0, 0], [10**9, 5]], step=256)
    assert build_slide_map(bag, {})["width"] <= MAX_GRID_SIDE


def test_a_patients_slides_lie_side_by_side():
    bag = Bag.joined("patient", [factories.make_grid_bag("a"), factories.make_grid_bag("b")])
    row = build_slide_map(bag, {"a": np.arange(60), "b": np.arange(60, 120)})
    assert len(get_layer_cells(row, "a")) == len(get_layer_cells(row, "b")) == 60
    assert max(get_layer_cells(row, "a"))[0] + 1 < min(get_layer_cells(row, "b"))[0]


def test_the_thumbnail_is_cropped_to_the_grid(tmp_path):
    image = Image.new("RGB", (400, 400), "blue")
    image.paste("red", (100, 200, 200, 250))
    image.save(path := tmp_path / "a.png")
    coords = [[1000, 2000], [1500, 2000]]
    bag = Bag("a", np.ones((2, 4)), coords, step=500, thumbnail=path, extent=(4000, 4000))
    cropped = np.array(Image.open(io.BytesIO(build_slide_map(bag, {})["thumbnail"])))
    assert cropped.shape == (50, 100, 3)
    assert (cropped[..., 0] > 240).all()


def test_an_audit_maps_the_views_that_it_predicted_on(tmp_path):
    bag, model = factories.make_grid_bag(), factories.make_model()
    result = bagshift.audit(model, Cohort.of([bag]), ["window(8)"], cap=40, **FAST_SETTINGS)
    result.write_tables(tmp_path)
    [row] = bagshift.load_result(tmp_path).tables["slide_maps"].to_dict("records")
    cells = list(map(tuple, (bag.coords - bag.coords.min(axis=0)) // 256))
    rows = [index for index, cell in enumerate(cells) if cell in get_layer_cells(row, "window(8)")]
    view = result.predictions.query("selector == 'window(8)' and draw == 0")
    assert factories.predict_probabilities(model, bag, rows)[1] == pytest.approx(
        view.prob_1.item(), abs=1e-5
    )
    assert np.count_nonzero(np.frombuffer(row["attention"], np.uint8)) == 40
