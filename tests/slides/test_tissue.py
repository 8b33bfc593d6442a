import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter
from skimage import morphology
from slides.factories import TISSUE_BOX, render_slide, write_slide

from bagshift.slides.extraction import extract
from bagshift.slides.morphology import close_mask, dilate_mask, open_mask
from bagshift.slides.settings import ExtractSettings
from bagshift.slides.tissue import compute_tissue_mask, find_tissue_patches

GLASS, PINK, PURPLE = (243, 243, 243), (220, 140, 190), (110, 30, 140)


INKS = {"blue": (30, 80, 190), "red": (190, 20, 35), "green": (20, 130, 90), "black": (25, 25, 25)}
both_methods = pytest.mark.parametrize("method", ["optical_density", "otsu"])


def compute_mask(rgb, method="optical_density", **settings):
    tight = ExtractSettings(encoder="unused", margin_um=0, mask_method=method, **settings)
    return compute_tissue_mask(rgb.astype(np.uint8), 8.0, tight)


def render_glass():
    return np.full((200, 200, 3), GLASS)


@given(
    seed=st.integers(0, 999),
    step=st.integers(5, 40),
    min_fraction=st.sampled_from([0.25, 0.5, 1.0]),
)
def test_patches_match_level_0_pixel_counts(seed, step, min_fraction):
    mask = np.random.default_rng(seed).random((13, 17)) < 0.6
    full = mask.repeat(7, axis=0).repeat(6, axis=1)
    height, width = full.shape
    expected = [
        [x, y]
        for y in range(0, height - step + 1, step)
        for x in range(0, width - step + 1, step)
        if full[y : y + step, x : x + step].mean() >= min_fraction
    ]
    assert find_tissue_patches(mask, (width, height), step, min_fraction).tolist() == expected


@pytest.mark.parametrize("level", [5, 128, 243])
@both_methods
def test_noise_on_black_grey_or_glass_is_not_tissue(level, method):
    assert not compute_mask(
        level + np.random.default_rng(0).integers(-4, 5, (200, 200, 3)), method
    ).any()


@both_methods
def test_black_border_does_not_remove_pale_tissue(method):
    rgb = render_glass()
    rgb[:80] = np.random.default_rng(0).integers(0, 8, (80, 200, 3))
    rgb[120:180, 50:150] = (235, 200, 220)
    assert compute_mask(rgb, method)[122:178, 52:148].all()
    assert not compute_mask(rgb, method)[:118].any()


@both_methods
def test_slide_without_glass_is_all_tissue(method):
    rgb = np.full((200, 200, 3), PINK)
    rgb[:100] = PURPLE
    assert compute_mask(rgb, method).all()


@both_methods
def test_only_small_holes_and_debris_are_removed(method):
    rgb = render_glass()
    rgb[20:120, 20:120] = rgb[150:160, 20:30] = rgb[150:170, 80:100] = PINK
    rgb[30:41, 30:41] = rgb[70:100, 70:100] = GLASS
    centres = [35, 85, 155, 160], [35, 85, 25, 90]
    assert compute_mask(rgb, method)[centres].tolist() == [True, False, False, True]
    assert compute_mask(rgb, method, max_hole_um2=0, max_debris_um2=0)[centres].tolist() == [
        0,
        0,
        1,
        1,
    ]


@given(
    seed=st.integers(0, 999), radius=st.integers(0, 9), density=st.sampled_from([0.01, 0.5, 0.99])
)
def test_morphology_matches_scikit_image(seed, radius, density):
    mask, disk = np.random.default_rng(seed).random((23, 31)) < density, morphology.disk(radius)
    assert np.array_equal(dilate_mask(mask, radius), morphology.dilation(mask, disk))
    assert np.array_equal(close_mask(mask, radius), morphology.closing(mask, disk))
    assert np.array_equal(open_mask(mask, radius), morphology.opening(mask, disk))


def render_section(rgb, texture=0.0):
    """Return glass with `rgb` at [40:160, 40:160], whose density varies by `texture`."""
    pixels = render_glass()
    exponent = 1 + texture * np.random.default_rng(0).uniform(-1, 1, (120, 120, 1))
    pixels[40:160, 40:160] = GLASS * np.divide(rgb, GLASS) ** exponent
    return pixels


def assert_only_section(mask):
    assert mask[43:157, 43:157].all()
    mask[36:164, 36:164] = False
    assert not mask.any()


@pytest.mark.parametrize("ink", INKS)
@pytest.mark.parametrize("is_opaque", [True, False])
@pytest.mark.parametrize("tissue_rgb", [PINK, (226, 218, 237), (184, 192, 215)])
def test_stroke_is_kept_on_tissue_and_excluded_on_glass(ink, is_opaque, tissue_rgb):
    stroke = Image.new("L", (200, 200))
    ImageDraw.Draw(stroke).rectangle((0, 80, 200, 110), 255)
    alpha = np.asarray(stroke.filter(ImageFilter.GaussianBlur(1)))[..., None] / 255
    pixels = render_section(tissue_rgb)
    if is_opaque:
        pixels = pixels * (1 - alpha) + alpha * INKS[ink]
    else:
        pixels = pixels * np.divide(INKS[ink], GLASS) ** (0.7 * alpha)
    assert_only_section(compute_mask(pixels))


@pytest.mark.parametrize(
    "rgb",
    [(70, 110, 190), (80, 170, 130), (210, 60, 70), (110, 105, 100), (140, 92, 56)],
    ids=["trichrome", "light green", "blood", "silver", "DAB"],
)
def test_textured_tissue_with_colour_of_ink_is_kept(rgb):
    assert_only_section(compute_mask(render_section(rgb, texture=0.3)))


def test_dab_does_not_remove_counterstained_tissue():
    pixels = render_section((184, 192, 215))
    pixels[40:160, 40:100] = (140, 92, 56)
    assert_only_section(compute_mask(pixels))


@pytest.mark.parametrize("fill", [0, 230, 255])
@pytest.mark.parametrize(
    "glass_rgb", [(238, 232, 222), (243, 232, 240), (222, 232, 240), (195, 197, 192)]
)
def test_tinted_glass_and_unscanned_area_do_not_change_mask(glass_rgb, fill):
    pixels = render_section((226, 218, 237)) * np.divide(glass_rgb, GLASS)
    assert_only_section(
        compute_mask(np.pad(pixels, ((0, 100), (0, 300), (0, 0)), constant_values=fill))
    )


def test_coverslip_edge_is_excluded_but_needle_core_is_kept():
    pixels = np.full((200, 800, 3), GLASS)
    pixels[20:32] = (150, 140, 190)
    pixels[100:160, 20:780] = PINK
    mask = compute_mask(pixels)
    assert (mask[:90].any(), mask[103:157, 23:777].all()) == (False, True)


def test_contact_sheet_puts_most_doubtful_mask_first(slide_directory, output_directory, settings):
    inked = render_slide(TISSUE_BOX)
    inked.paste(INKS["green"], (900, 0, 1200, 1024))
    write_slide(slide_directory / "c.tiff", inked)
    for _ in range(2):  # The second run skips every slide.
        with Image.open(
            extract(slide_directory, output_directory, settings).contact_sheet
        ) as sheet:
            cells = np.split(np.asarray(sheet, int), 3, axis=1)
        ink_fractions = [(np.abs(cell - INKS["green"]).max(axis=2) < 10).mean() for cell in cells]
        assert [fraction > 0.1 for fraction in ink_fractions] == [True, False, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tissue_boxes", "artefact_boxes"),
    [
        ("heavy_ink", [(100, 130, 390, 400)], [(450, 250, 465, 330), (10, 0, 50, 20)]),
        ("pen_green", [(400, 320, 600, 400), (430, 590, 560, 650)], [(140, 130, 200, 300)]),
        ("pen_red", [(300, 250, 700, 750)], [(75, 350, 135, 450)]),
        ("pen_black", [], [(0, 0, 644, 2231)]),
        ("coverslip_ihc", [(700, 300, 800, 345)], [(0, 20, 1488, 65), (0, 230, 600, 300)]),
    ],
)
def test_real_thumbnails_keep_tissue_and_exclude_artefacts(
    public_data, name, tissue_boxes, artefact_boxes
):
    """The boxes are model-labelled."""
    with Image.open(public_data / f"thumbnails/{name}.png") as image:
        mask = compute_tissue_mask(np.asarray(image), 16, ExtractSettings(encoder="unused"))
    for left, top, right, bottom in tissue_boxes:
        assert mask[top:bottom, left:right].mean() > 0.95
    for left, top, right, bottom in artefact_boxes:
        assert mask[top:bottom, left:right].mean() < 0.05
