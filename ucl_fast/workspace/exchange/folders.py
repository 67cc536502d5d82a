"""Reads folders by class back, after a person has sorted them."""

from pathlib import Path

from ucl_fast.data.folders import ImageFolder
from ucl_fast.data.label_text import folded
from ucl_fast.workspace.exchange.annotations import Annotation, Annotations
from ucl_fast.workspace.exchange.manifest import Manifest


def read_folders(manifest: Manifest) -> Annotations:
    """Takes each image's folder as its class.

    An image is known by its content, so it may be renamed; or else by its name.
    """
    root, by_name = manifest.root, {folded(name): n for n, name in enumerate(manifest.files)}

    def place_of(file: str) -> int | None:
        named, same = by_name.get(folded(Path(file).name)), manifest.places_like(root / file)
        return named if named in same or not same else same[0]

    files = ImageFolder(root).files
    if loose := [file.as_posix() for file in files if len(file.parts) != 2]:
        raise ValueError(
            f"{root}, {', '.join(loose[:5])}: expected it directly in a class's folder"
        )
    return Annotations(
        origin=root,
        manifest=manifest,
        items=[Annotation(file.as_posix(), file.as_posix(), file.parts[0]) for file in files],
        place_of=place_of,
        copy_of=lambda _, where: root / where,
    )
