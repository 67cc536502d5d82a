"""Reads the labels of a folder that `share` wrote, whose manifest maps subfolders to classes."""

import json

from ucl_fast.data.folders import ImageFolder
from ucl_fast.data.label_text import fold_text

MANIFEST = ".ucl-fast.json"
# An image in _novel or _junk gets this label, and is not learned.
NO_CLASS = "id:none"


def read_shared_labels(folder: ImageFolder) -> list[str] | None:
    """Returns each image's class as "name:..." or "id:...", or None for a folder not so written.

    A subfolder that the manifest does not list gives its own name, with no prefix.

    Raises:
        ValueError: If an image is in a proposal's folder or in none, or the manifest is damaged.
    """
    if not (path := folder.root / MANIFEST).is_file():
        return None
    try:
        values = json.loads(path.read_bytes())
        if "titles" in values:  # A labelling tool's export has no folder for each class.
            return None
        names, proposed = dict(values["names"]), set(values["proposed"])
        ids = {fold_text(name): int(label) for name, label in values["folders"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None
    labels = []
    for file in folder.files:
        label = ids.get(fold_text(file.parts[0]))
        title = file.parts[0].partition("=")[0]  # A folder may be called "proposed 3 = bed".
        if len(file.parts) == 1 or ids.get(fold_text(title)) in proposed:
            raise ValueError(
                f"{folder.root / file} is in no class's folder; learn a discovery's proposals "
                "with accept --folders, or give their folders the classes' names"
            )
        if label is None:
            labels.append(file.parts[0])
        elif label < 0:
            labels.append(NO_CLASS)
        else:
            labels.append(f"name:{names[label]}" if label in names else f"id:{label}")
    return labels
