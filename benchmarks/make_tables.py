"""Makes the tables and the plot in docs/benchmarks/ from the files in benchmarks/figures/.

    python benchmarks/make_tables.py

pages.toml says which tables stand on which page, and gives their captions.
"""

import re
import statistics
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import figure_file
import plot
import table
from figure_file import Case, Figures

DOCS = Path(__file__).parents[1] / "docs/benchmarks"
PAGES = tomllib.loads(Path(__file__).with_name("pages.toml").read_text(encoding="utf-8"))
GROUPS = {title: group for page in PAGES.values() for title, group in page["groups"].items()}
SUMMARY_PAGE, PLOT = "performance.md", "performance.png"
NOTICE = "<!-- benchmarks/make_tables.py writes this from benchmarks/figures/. Do not edit it. -->"
SUMMARY_END = "<!-- The generated table ends here. -->"


class Job(NamedTuple):
    """Holds a line of the summary: one group's speed-ups over the fastest peer on one machine."""

    title: str
    machine: str
    speed_ups: list[float]


def tables_of(group: str, files: list[Figures]) -> Iterator[tuple[Figures, list[Case]]]:
    """Yields a group's cases for each machine that has any, those on a GPU apart."""
    for figures in files:
        cases = [case for case in figures.cases if case.group == group]
        for part in table.by_group(cases).values():
            yield figures, part


def short_name(figures: Figures, cases: list[Case]) -> str:
    """Names the GPU if the cases ran on it, and otherwise the machine."""
    if figures.machine.gpu is None:
        return figures.name
    return figures.machine.gpu if cases[0].on_gpu else f"CPU of {figures.name}"


def provenance(figures: Figures, cases: list[Case]) -> str:
    """Returns the line under a table, which names the machine and the libraries' versions."""
    versions = dict.fromkeys(f"{name} {v}" for case in cases for name, v in case.versions.items())
    libraries = f" Versions: {', '.join(versions)}." if versions else ""
    return f"*{short_name(figures, cases)}: {figures.machine}.{libraries}*\n"


def page_text(page: dict[str, Any], files: list[Figures]) -> str:
    """Returns a page of tables. A group with no stored figures is left out."""
    parts = [f"{NOTICE}\n", f"# {page['title']}\n", f"{page['text']}\n"]
    for title, group in page["groups"].items():
        tables = list(tables_of(title, files))
        if tables:
            parts += [f"## {title}\n", f"{group['text']} (`benchmarks/{group['source']}`)\n"]
        for figures, cases in tables:
            parts += [table.case_table(cases), provenance(figures, cases)]
    return "\n".join(parts)


def summary_jobs(files: list[Figures]) -> list[Job]:
    """Returns a line for each group that pages.toml gives a `summary` title, on each machine."""
    jobs = []
    for title, group in GROUPS.items():
        for figures, cases in tables_of(title, files) if "summary" in group else ():
            if speed_ups := [ratio for case in cases if (ratio := case.speed_up())]:
                jobs.append(Job(group["summary"], short_name(figures, cases), speed_ups))
    return jobs


def summary_table(jobs: list[Job]) -> str:
    rows = []
    for job in jobs:
        ratios = [summarise(job.speed_ups) for summarise in (min, statistics.median, max)]
        rows.append([job.title, job.machine, str(len(job.speed_ups)), *map(table.multiple, ratios)])
    return table.markdown(["Job", "Machine", "Cases", "Least", "Median", "Greatest"], rows)


def with_summary(text: str, jobs: list[Job]) -> str:
    """Returns the page with a new summary table between its two marker comments."""
    block = f"{NOTICE}\n\n{summary_table(jobs)}\n{SUMMARY_END}"
    pattern = f"{re.escape(NOTICE)}.*{re.escape(SUMMARY_END)}"
    text, count = re.subn(pattern, lambda _: block, text, flags=re.DOTALL)
    if not count:
        raise ValueError(f"{SUMMARY_PAGE} lacks the comments {NOTICE} and {SUMMARY_END}")
    return text


def update(files: list[Figures], docs: Path = DOCS, *, dry_run: bool = False) -> list[str]:
    """Rewrites the pages and the plot that differ from the figures, and returns their names.

    Raises:
        ValueError: If a stored group is on no page.
    """
    if unknown := {case.group for figures in files for case in figures.cases} - GROUPS.keys():
        raise ValueError(f"pages.toml does not list the groups {sorted(unknown)}")
    jobs = summary_jobs(files)
    texts = {f"{name}.md": page_text(page, files) for name, page in PAGES.items()}
    texts[SUMMARY_PAGE] = with_summary((docs / SUMMARY_PAGE).read_text(encoding="utf-8"), jobs)
    stale = []
    for name, text in texts.items():
        path = docs / name
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            stale.append(name)
            if not dry_run:
                path.write_text(text, encoding="utf-8")
    speed_ups = {f"{job.title} ({job.machine})": job.speed_ups for job in jobs}
    if not plot.shows(speed_ups, docs / PLOT):
        stale.append(PLOT)
        if not dry_run:
            plot.draw(speed_ups, docs / PLOT)
    return stale


if __name__ == "__main__":
    print("Rewrote:", ", ".join(update(figure_file.read_all())) or "nothing")
