"""`bagshift extract`."""

from pathlib import Path
from typing import Annotated

import typer

from bagshift.core.errors import InputError, format_names


def extract(
    source: Annotated[
        Path,
        typer.Argument(metavar="SLIDES_DIR", help="Slides, or one directory of images per case."),
    ],
    encoder: Annotated[
        str, typer.Option(help="hf-hub:OWNER/NAME[@REVISION], or a model's directory.")
    ],
    out: Annotated[Path, typer.Option(help="The directory for features and thumbnails.")],
    mpp: Annotated[
        float | None,
        typer.Option(help="Micrometres per pixel, for slides that state none."),
    ] = None,
    mpp_table: Annotated[
        Path | None,
        typer.Option(help="A table with the columns slide_id and mpp. It overrides slides' tags."),
    ] = None,
    coords: Annotated[
        Path | None,
        typer.Option(help="Encode the patches in this directory of TRIDENT or CLAM coordinates."),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME=VALUE",
            help="A setting, such as patch_px=512, mask_method=otsu or precision=float16.",
        ),
    ] = None,
    workers: Annotated[int, typer.Option(min=1, help="Local processes.")] = 1,
    scheduler: Annotated[str | None, typer.Option(help="A Dask scheduler's address.")] = None,
    device: Annotated[
        str, typer.Option(help="auto, cpu, cuda, cuda:N, or a list such as cuda:0,cuda:1.")
    ] = "auto",
) -> None:
    """Encode slides, or directories of images, into bags of features."""
    from bagshift.slides.settings import ExtractSettings

    options = {"encoder": encoder, "mpp": mpp, "mpp_table": mpp_table, "coords": coords}
    values = {name: str(value) for name, value in options.items() if value is not None}
    settings = ExtractSettings.parse(parse_assignments(values, assignments or []))

    # Imported after validation, so that an invalid setting is reported without waiting for torch.
    from bagshift.slides import extraction

    result = extraction.extract(
        source, out, settings, device=device, workers=workers, scheduler=scheduler
    )
    typer.echo(
        f"{len(result.written)} written, {len(result.skipped)} already finished, "
        f"{len(result.failed)} failed. Features: {result.features}"
    )
    if result.contact_sheet:
        typer.echo(f"Tissue masks, with likely failures first: {result.contact_sheet}")
    for directory in result.earlier:
        typer.echo(f"Earlier bags are kept in {directory}")
    if result.displaced:
        names = format_names(f"{path.parent.name}/{path.name}" for path in result.displaced)
        typer.echo(f"Images that BagShift did not write were kept. Its own are {names}.", err=True)
    if result.ignored:
        names = format_names(path.name for path in result.ignored)
        typer.echo(f"Ignored, as neither slides nor images of a case: {names}.", err=True)
    if result.failed:
        causes = [f"  - {bag_id}: {cause}" for bag_id, cause in result.failed.items()]
        raise InputError("\n".join(["These have no features:", *causes]))


def parse_assignments(options: dict[str, str], assignments: list[str]) -> dict[str, str]:
    """Return `options` with each NAME=VALUE of `assignments`. A repeated name is an error."""
    values = dict(options)
    for assignment in assignments:
        name, separator, value = (part.strip() for part in assignment.partition("="))
        if not separator:
            raise InputError(f"--set takes NAME=VALUE, not {assignment!r}.")
        if name in values:
            raise InputError(f"The setting {name!r} is given twice. Keep one.")
        values[name] = value
    return values
