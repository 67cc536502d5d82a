"""Arguments and options that several commands take, and how they are read."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from ucl_fast.data.base import Source
    from ucl_fast.data.open import Split

# The methods are spelled out, since listing them would load torch for every --help.
METHODS = "distill, lucir, refine, finetune, icarl, wa, bic, der or prototypes"
BACKBONES = "resnet32, dinov2-small, timm:NAME, torchvision:NAME or none"
Device = Annotated[
    str | None, Option(help="cpu, cuda, cuda:1, mps, ...", show_default="cuda if any")
]
Folder = Annotated[Path, Argument(help="The learner's folder.")]
Images = Annotated[
    Path,
    Argument(
        help="A folder of images or of Parquet parts, an image, a .csv, .parquet, .npy or .npz, "
        "FILE.npz:NAME, or FOLDER:SPLIT."
    ),
]
Column = Annotated[
    list[str] | None,
    Option(help="A table's column of paths or embeddings; repeat it, or give 'e*' for e0, e1..."),
]
Skip = Annotated[bool, Option("--skip-unreadable", help="Name unreadable images, and go on.")]
Accept = Annotated[float, Option(help="The share of known images that count as known.")]
Names = Annotated[list[str] | None, Option(metavar="CLASS=NAME", help="Repeat it for more.")]
Labels = Annotated[Path | None, Option(help="An .npy with a label for each row.")]
LabelColumn = Annotated[str | None, Option(help="A table's column of labels.")]
ClassLevel = Annotated[
    int | None, Option(help="Which folder of a path is the class; 2 for IMAGES/train/cat.")
]


def open_images(
    images: Path,
    skip_unreadable: bool,
    input_columns: list[str] | None,
    label_column: str | None = None,
    class_level: int | None = None,
    labelled: "Split | None" = None,
) -> "Source":
    """Opens a command's IMAGES argument, and refuses options that do not apply to its kind."""
    from ucl_fast.data.folders import ImageFolder
    from ucl_fast.data.open import open_source
    from ucl_fast.data.tables.table import Table, is_table_path

    given: Any = images
    is_table = is_table_path(images.expanduser())
    if (input_columns or label_column) and not is_table:
        raise ValueError(f"a column was named, and {images} is no CSV or Parquet table")
    if images.expanduser().is_dir() and not is_table:
        given = ImageFolder(images, skip_unreadable=skip_unreadable, class_level=class_level)
    elif class_level is not None:
        raise ValueError(f"--class-level is for a folder of images, and {images} is none")
    elif skip_unreadable and is_table:
        raise ValueError("--skip-unreadable is for a folder; take those rows out of the table")
    elif input_columns or label_column:
        given = Table(images, inputs=input_columns, labels=label_column)
    return open_source(given, labelled=labelled)


def split_pairs(options: list[str] | None) -> list[tuple[str, str]]:
    """Returns the two sides of each LEFT=RIGHT option."""
    pairs = [option.partition("=") for option in options or ()]
    if wrong := [left for left, sign, _ in pairs if not sign]:
        raise ValueError(f"{wrong[0]!r} has no '='; expected two parts, as in 10=tiger")
    return [(left.strip(), right.strip()) for left, _, right in pairs]


def given_settings(**options: Any) -> dict[str, Any]:
    """Returns the options that were given, as arguments of `Learner`."""
    given = {key: value for key, value in options.items() if value is not None}
    return given | ({"backbone": None} if given.get("backbone") == "none" else {})


def output_file(out: Path, suffix: str) -> Path:
    """Returns the path to write. It is checked now, since the work may take long."""
    out = out.expanduser()
    if out.suffix.lower() != suffix or out.is_dir() or not out.parent.is_dir():
        raise ValueError(f"--out is {out}; expected a {suffix} file in a folder that exists")
    return out
