"""Builds the stages that an engine does not have yet."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from repro.container.base_image import BaseImage
from repro.container.context import File, tar_stream
from repro.container.docker_client import DockerDaemon, follow
from repro.container.reference import NAMESPACE
from repro.container.stages import Stage, instructions
from repro.protocol.io import to_jsonable
from repro.protocol.records import Image
from repro.stack.interpreter import IMAGE
from repro.stack.uv import Progress
from repro.utils.cache import file_lock, held_part


def tags(base: str, stages: Sequence[Stage]) -> list[str]:
    """The tag of each stage. `base` ends in the base's digest or id."""
    content, found = hashlib.sha256(base.rpartition("sha256:")[2].encode()), []
    for stage in stages:
        for chunk in tar_stream([File("Dockerfile", instructions(stage.kind).encode()), *stage.identity()]):
            content.update(chunk)
        found.append(f"{NAMESPACE}/{stage.repository}:{content.hexdigest()[:16]}")
    return found


def build(engine: DockerDaemon, base: str, stages: Sequence[Stage], progress: Progress) -> Image:
    exact_base = base if "@" in base else f"{base} {engine.ensure_image(base, progress)}"
    names = tags(exact_base, stages)
    present = max((index + 1 for index, name in enumerate(names) if engine.image_id(name)), default=0)
    parent = engine.ensure_image(names[present - 1] if present else base, progress)
    for stage, name in list(zip(stages, names, strict=True))[present:]:
        waiting = partial(progress, "Waiting for another run to finish building this image")
        with file_lock(held_part("builds") / name.rpartition(":")[2], waiting):
            if engine.image_id(name) is None:
                _build_stage(engine, parent, stage, Image(name, exact_base), progress)
        parent = engine.ensure_image(name, progress)
    return Image(names[-1], exact_base, parent)


def _build_stage(engine: DockerDaemon, parent: str, stage: Stage, image: Image, progress: Progress) -> None:
    with stage.files(lambda: BaseImage.probe(engine, parent), progress) as files:
        files = [*files, File(IMAGE, json.dumps(to_jsonable(image)).encode())]
        dockerfile = File("Dockerfile", f"FROM {parent}\n{instructions(stage.kind)}".encode())
        context = tar_stream([dockerfile, *(replace(each, name=f"{stage.kind}/{each.name}") for each in files)])
        with engine.asked_to(f"build {image.tag}", patient=True) as api:
            messages = api.build(
                fileobj=context,  # type: ignore[arg-type]  # Any stream of bytes will do.
                custom_context=True,
                tag=image.tag,
                network_mode="none",
                use_config_proxy=False,
                rm=True,
                forcerm=True,
                decode=True,
            )
            follow(messages, f"build {image.tag}")
