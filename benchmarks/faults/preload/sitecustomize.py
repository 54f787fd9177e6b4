"""Imports an architecture's library once, before the launcher forks its ranks, which saves seconds for each rank."""

import os
from importlib import import_module

_NAME = os.environ["ARCHITECTURE"]
_VISION = {"resnet": "timm", "convnext": "timm", "mobilenet": "torchvision.models"}

import_module(_VISION.get(_NAME, f"transformers.models.{_NAME}.modeling_{_NAME}"))
