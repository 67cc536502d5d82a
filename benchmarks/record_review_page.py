"""Stores the times that review_page.py prints in this machine's file of figures.

python benchmarks/review_page.py FOLDER | python benchmarks/record_review_page.py FILE.json
"""

import argparse
import re
import sys
from pathlib import Path

import environment
import figure_file
from figure_file import Case

NUMBER = r"(\d+(?:\.\d+)?)"
HEADER = re.compile(r"([\d,]+) images.*Chromium (\S+)", re.DOTALL)
ACTION = re.compile(rf"^(.+): {NUMBER} s(?:; {NUMBER} s with .*)?$", re.MULTILINE)
SCROLL = re.compile(
    rf"^(.+): median frame {NUMBER} ms, 95th percentile {NUMBER}; median script {NUMBER};",
    re.MULTILINE,
)
SCROLL_COLUMNS = ["Median frame", "95th percentile", "Median time in the script"]


def parse(output: str) -> list[Case]:
    """Returns a case for each action and each way of scrolling that review_page.py timed.

    Raises:
        ValueError: If the text is not the output of a whole run.
    """
    header, actions, scrolls = HEADER.search(output), ACTION.findall(output), SCROLL.findall(output)
    if not (header and actions and scrolls):
        raise ValueError(f"this is not the output of review_page.py: {output!r}")
    shared = {
        "values": {"Images": int(header[1].replace(",", ""))},
        "versions": {"Chromium": header[2]},
    }
    cases = []
    for name, time, with_images in actions:
        seconds = {"Time": float(time)}
        if with_images:
            seconds["With the tiles' images"] = float(with_images)
        cases.append(Case(group="The review page: actions", name=name, seconds=seconds, **shared))
    for name, *milliseconds in scrolls:
        times = [round(float(time) / 1e3, 6) for time in milliseconds]
        seconds = dict(zip(SCROLL_COLUMNS, times, strict=True))
        cases.append(Case(group="The review page: scrolling", name=name, seconds=seconds, **shared))
    return cases


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("figures", type=Path, help="this machine's file in benchmarks/figures/")
    path = parser.parse_args().figures
    output = sys.stdin.read()
    print(output, end="")
    figure_file.store(path, environment.this_machine(), parse(output))
