"""Takes an image to a registry, a file or another engine."""

from pathlib import Path

from repro.base.errors import CannotRun
from repro.contract.files import replacing
from repro.stack.image.engine import Engine, follow
from repro.stack.image.reference import split
from repro.stack.uv import Progress


def push(engine: Engine, image: str, reference: str, progress: Progress) -> str:
    """Returns the reference by digest. Where `reference` has no tag, it gets the image's own."""
    repository, tag = split(reference)
    tag = tag or split(image)[1]
    progress(f"Pushing {repository}:{tag}")
    with engine.asked_to(f"push {reference}", patient=True) as api:
        api.tag(image, repository, tag)
        follow(api.push(repository, tag, stream=True, decode=True), f"push {reference}")
    return f"{repository}@{registry_digest(engine, f'{repository}:{tag}')}"


def registry_digest(engine: Engine, reference: str) -> str:
    """What the registry calls `reference` today. Nothing is pulled."""
    with engine.asked_to(f"ask the registry for {reference}") as api:
        return str(api.inspect_distribution(reference)["Descriptor"]["digest"])


def save(engine: Engine, image: str, path: Path, progress: Progress) -> None:
    progress(f"Saving {path}")
    with replacing(path) as partial, engine.asked_to(f"save {image}", patient=True) as api, partial.open("wb") as file:
        file.writelines(api.get_image(image))


def copy(source: Engine, image: str, target: Engine, progress: Progress) -> None:
    if target.image_id(image):
        return
    progress(f"Copying {image} to {target.address}")
    doing = f"copy {image} to {target.address}"
    with source.asked_to(doing, patient=True) as giver, target.asked_to(doing, patient=True) as taker:
        follow(taker.load_image(giver.get_image(image), quiet=True), doing)
    if not target.image_id(image):
        raise CannotRun(f"could not {doing}: the engine does not have it afterwards")
