"""Reads folders by class back, after a person has sorted them."""

from pathlib import Path

from ucl_fast.data.folders import ImageFolder
from ucl_fast.data.label_text import fold_text
from ucl_fast.workspace.exchange.annotations import Annotation, Annotations
from ucl_fast.workspace.exchange.manifest import Manifest


def read_folders(manifest: Manifest) -> Annotations:
    """Takes each image's folder as its class.

    An image is recognised by its content or else by its name, so it may have been renamed or
    retouched, but not both.
    """
    root, by_name = manifest.root, {fold_text(name): n for n, name in enumerate(manifest.files)}

    def find_index(file: str) -> int | None:
        same_name = by_name.get(fold_text(Path(file).name))
        same_content = manifest.match_content(root / file)
        return same_name if same_name in same_content or not same_content else same_content[0]

    files = ImageFolder(root).files
    if loose := [file.as_posix() for file in files if len(file.parts) != 2]:
        raise ValueError(
            f"{root}, {', '.join(loose[:5])}: expected it directly in a class's folder"
        )
    return Annotations(
        origin=root,
        manifest=manifest,
        items=[Annotation(file.as_posix(), file.as_posix(), file.parts[0]) for file in files],
        find_index=find_index,
        find_copy=lambda _, location: root / location,
    )
