"""`kyvvu report`: what each policy did, who approved what, and whether the journal is intact."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from kyvvu_core.analysis.in_force import PoliciesInForce
from kyvvu_core.analysis.summary import Summary
from kyvvu_core.cli import options
from kyvvu_core.cli.report_page import page
from kyvvu_core.cli.report_sections import Section, cell_text, label, scope_text, sections
from kyvvu_core.cli.terminal import CANNOT_RUN, errors_as_exit, fail
from kyvvu_core.journal import audit
from kyvvu_core.journal.chain import BrokenChain
from kyvvu_core.journal.reading import TaskFilter
from kyvvu_core.policies.manifest import BASELINE
from kyvvu_core.trial.loaded_policies import LoadedPolicies
from kyvvu_core.vocabulary.errors import JournalError
from kyvvu_core.vocabulary.values import JsonObject, printable

_WIDEST_COLUMN = 60


@errors_as_exit(CANNOT_RUN)
def report(
    file: Annotated[Path | None, Argument(help="Write it here. Default: stdout.")] = None,
    agent: options.Agent = None,
    since: Annotated[float | None, options.time_option("Only steps since")] = None,
    until: Annotated[float | None, options.time_option("Only steps until")] = None,
    as_json: options.AsJson = False,
    as_html: Annotated[bool, Option("--html", help="Emit one page, with a chart.")] = False,
    manifest: Annotated[
        list[str] | None, options.manifest_option("Was in force, if the journal does not say.")
    ] = None,
    log_location: options.LogLocation = None,
) -> None:
    """Say what each policy blocked, asked, warned or would have, and who approved what.

    Exits with 1 if the journal's chain does not verify, and 2 if it could not run.
    """
    if as_json and as_html:
        fail("Give --json or --html, not both.", CANNOT_RUN)
    suffixes = (".html", ".htm") if as_html else (".json",) if as_json else (".txt",)
    if file and file.suffix not in suffixes:
        # So that a journal or a manifest that is named here by mistake is not written over.
        fail(f"{file} must end in .txt, or in .html with --html, or .json with --json.", CANNOT_RUN)
    reader, wanted = options.open_reader(log_location), TaskFilter(agent, None, since, until)
    given = LoadedPolicies.from_files(manifest or BASELINE).policies
    summary = Summary(reader, wanted, PoliciesInForce(reader.database, [given]))
    try:
        for task in options.read_tasks(reader, wanted._replace(with_pruned=True), "Reading"):
            summary.add_task(task)
    except BrokenChain as error:
        summary.add_damage(error)
    try:
        audit.verify_no_strays(reader)
    except JournalError as error:
        summary.add_damage(error)

    found = summary.as_json()
    if as_html:
        text = page(found)
    elif as_json:
        text = json.dumps(found, indent=2) + "\n"
    else:
        text = "".join(f"{printable(line)}\n" for line in _lines(found))
    if file:
        file.write_text(text, encoding="utf-8")
    else:
        sys.stdout.write(text)
    raise Exit(0 if found["chain"]["ok"] else 1)


def _lines(found: JsonObject) -> Iterator[str]:
    yield scope_text(found)
    counts = {"tasks": found["tasks"], "steps": found["steps"]}
    counts |= {key: count for key, count in found["counts"].items() if count}
    yield " ".join(f"{label(key)}: {count:,}." for key, count in counts.items())
    for section in sections(found):
        yield from ("", section.title.upper(), *section.sentences)
        if section.rows:
            yield from _table(section)


def _table(section: Section) -> Iterator[str]:
    aligns = ["<" if at < section.text_columns else ">" for at in range(len(section.columns))]
    texts = [
        [printable(cell_text(cell)) for cell in cells]
        for cells in (section.columns, *(row.cells for row in section.rows))
    ]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*texts, strict=True)]
    for cells, notes in zip(texts, [(), *(row.notes for row in section.rows)], strict=True):
        laid_out = zip(cells, aligns, widths, strict=True)
        yield "  ".join(f"{cell:{align}{width}}" for cell, align, width in laid_out).rstrip()
        yield from (f"    {' '.join(note.split())}" for note in notes)
