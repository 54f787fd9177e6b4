"""Builds an image as a chain of stages, and skips the stages that the Docker daemon already has.

Every stage is one build of docker/Dockerfile on the image of the stage before it. A stage's tag is a hash of its
inputs and of all earlier ones, so it is known before anything is installed. Docker's own layer cache could not do
this, because it must receive the gigabytes of a stack's packages before it can tell that they are unchanged.
"""

import hashlib
import subprocess
import tempfile
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from repro.container.docker_client import DockerDaemon, follow
from repro.container.reference import NAMESPACE
from repro.container.stages import BaseImage, ImageStage, read_files
from repro.protocol.io import write_json
from repro.protocol.records import Image
from repro.stack.interpreter import IMAGE
from repro.stack.uv import Progress
from repro.utils import paths
from repro.utils.cache import file_lock, held_part
from repro.utils.errors import CannotRun


def tags(base: str, stages: Sequence[ImageStage]) -> list[str]:
    """Return the tag of each stage without asking a Docker daemon. `base` must end in the base's digest or id."""
    inputs, stage_tags = hashlib.sha256(base.rpartition("sha256:")[2].encode()), []
    for stage in stages:
        inputs.update(repr((stage.target, stage.install_inputs(), sorted(_context_files(stage).items()))).encode())
        stage_tags.append(f"{NAMESPACE}/{stage.repository}:{inputs.hexdigest()[:16]}")
    return stage_tags


def build(daemon: DockerDaemon, base: str, stages: Sequence[ImageStage], progress: Progress) -> Image:
    """Build the stages that come after the last one that the daemon has, and return the final image."""
    exact_base = base if "@" in base else f"{base} {daemon.ensure_image(base, progress)}"
    stage_tags = tags(exact_base, stages)
    built_count = max((index + 1 for index, tag in enumerate(stage_tags) if daemon.image_id(tag)), default=0)
    parent = daemon.ensure_image([base, *stage_tags][built_count], progress)
    on_wait = partial(progress, "Waiting for another run to finish building this image")
    for stage, tag in zip(stages[built_count:], stage_tags[built_count:], strict=True):
        with file_lock(held_part("builds") / tag.rpartition(":")[2], on_wait):
            if daemon.image_id(tag) is None:
                _build_stage(daemon, parent, stage, Image(tag, exact_base), progress)
        parent = daemon.ensure_image(tag, progress)
    return Image(stage_tags[-1], exact_base, parent)


def _context_files(stage: ImageStage) -> dict[str, bytes]:
    """Return the stage's own files together with those that every build of the Dockerfile needs."""
    return read_files([paths.DOCKER / "Dockerfile", paths.DOCKER / "scripts/finish.py"], paths.DOCKER) | stage.files()


def _build_stage(daemon: DockerDaemon, parent: str, stage: ImageStage, image: Image, progress: Progress) -> None:
    """Stage the build context in the cache, where uv can hard-link the packages, and build it on `parent`."""
    with tempfile.TemporaryDirectory(prefix="repro-context-", dir=held_part("builds")) as scratch:
        context = Path(scratch)
        for name, content in _context_files(stage).items():
            (context / name).parent.mkdir(parents=True, exist_ok=True)
            (context / name).write_bytes(content)
        stage.install(context, partial(BaseImage.probe, daemon, parent), progress)
        write_json(context / IMAGE, image)
        with closing(_tar_stream(context)) as archive, daemon.asked_to(f"build {image.tag}", patient=True) as api:
            messages = api.build(
                fileobj=archive,  # type: ignore[arg-type]  # The SDK takes any stream of bytes.
                custom_context=True,
                dockerfile="docker/Dockerfile",
                target=stage.target,
                buildargs={"BASE": parent, "REPRO_STACK": ""},
                tag=image.tag,
                network_mode="none",
                use_config_proxy=False,
                rm=True,
                forcerm=True,
                decode=True,
            )
            follow(messages, f"build {image.tag}")


def _tar_stream(folder: Path) -> Generator[bytes, None, None]:
    """Yield a folder as a tar archive. Given the folder itself, the SDK would first copy it all to a temporary file."""
    # The builder's umask and user name must stay out of the image, because any user may run it.
    options = ["--mode=u=rwX,go=rX", "--owner=0", "--group=0", "--numeric-owner", "--exclude=__pycache__"]
    command = ["tar", "--create", "--file=-", "--dereference", "--hard-dereference", "--warning=none", *options, "."]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as tar:
        assert tar.stdout is not None
        yield from iter(partial(tar.stdout.read, 1 << 20), b"")
    # Exit code 1 says only that a file's metadata changed, which happens when another install links to it. Raising
    # before the stream ends keeps the daemon from building an incomplete context.
    if tar.returncode not in (0, 1):
        raise CannotRun(f"could not pack {folder} for the Docker daemon: tar exited with code {tar.returncode}")
