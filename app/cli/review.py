"""`lasttoken review`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.errors import Conflict, InvalidInput
from ..core.settings import Settings
from .options import options_from

_BATCH, _AUDITED = 20, 50


def register(app: typer.Typer) -> None:
    app.command()(review)


@options_from(Settings, only=("data_dir", "upstream"))
def review(
    verifier: Annotated[str, typer.Argument(help="Its name.")],
    accuracy: Annotated[float, typer.Option(help="The level to certify, or to audit once it is on offer.")],
    labels: Annotated[
        Path | None, typer.Option(exists=True, help="A table of answer_id and label (1, 0, skip or none) to take in.")
    ] = None,
    output: Annotated[Path | None, typer.Option(help="A CSV file for the answers to label next.")] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, max=2000, help=f"Default: as many as are likely needed; {_AUDITED} to audit.")
    ] = None,
    judge: Annotated[str | None, typer.Option(help="An upstream that labels in a person's place.")] = None,
    finish: Annotated[bool, typer.Option("--finish", help="Certify the coverage that the labels so far give.")] = False,
    widen: Annotated[bool, typer.Option("--widen", help="Review a level that a higher one has put on offer.")] = False,
    version: Annotated[int | None, typer.Option(help="Default: the live one, or a newer one that waits.")] = None,
    **values: Any,
) -> None:
    """Certify or audit a level by labelling a few answers, in a spreadsheet or with a judge."""
    from ..core.strict import parse
    from ..review.desk import Desk, Review
    from ..review.sheets import read_marks, write_items

    settings = parse(Settings, values)
    desk = Desk(settings.data_dir)
    if output and output.suffix.lower() != ".csv":
        raise InvalidInput(f"must end in .csv, and is {output}", "output")
    if output and output.exists() and not (labels and labels.samefile(output)):
        raise Conflict(f"{output} exists, and may hold labels. Give it as --labels too, or choose another name")

    def standing(count: int) -> Review:
        return desk.review(verifier, accuracy, version, count, widen)

    version = standing(0).version
    if labels:
        desk.label(verifier, marks := read_marks(labels))
        typer.echo(f"Took in {len(marks)} labels.")
    if judge:
        from ..review.judging import judge_items

        first = standing(0).state
        if first == "on_offer":
            judge_items(desk, verifier, standing(limit or _AUDITED).items, judge, settings)
        while first != "on_offer" and (now := standing(_BATCH)).state == "labelling":
            judge_items(desk, verifier, now.items, judge, settings)
    if finish:
        desk.finish(verifier, accuracy, version)
    now = standing(0)
    if output:
        now = standing(limit or (_AUDITED if now.state == "on_offer" else max(_BATCH, now.needed)))
    if now.audit and now.audit.labelled:
        which = "the first " if now.audit.state == "broken" else ""
        typer.echo(f"Audit: {now.audit.state}, with {now.audit.right} of {which}{now.audit.labelled} right.")
    typer.echo(now.message)
    if output and now.items:
        write_items(output, now.items)
        typer.echo(f"Fill in the label column of the {len(now.items)} rows in {output}, then give it as --labels.")
    elif now.state == "labelling":
        typer.echo("--output FILE.csv writes the answers to label.")
