"""A workload for accuracy.yaml: a residual network with BatchNorm, whose float32 weights run under bf16 autocast."""

import torch
from torch import Tensor, nn

_IMAGES, _CLASSES = 96, 1000


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    """Return a convolution followed by BatchNorm."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    """The bottleneck block of ResNet-50."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        width = outputs // 4
        self.narrow = _convolution(inputs, width, 1)
        self.mix = _convolution(width, width, 3, stride)
        self.widen = _convolution(width, outputs, 1)
        self.shortcut = nn.Identity() if inputs == outputs else _convolution(inputs, outputs, 1, stride)

    def forward(self, features: Tensor) -> Tensor:
        return (self.widen(self.mix(self.narrow(features).relu()).relu()) + self.shortcut(features)).relu()


class Network(nn.Module):
    """An image classifier with four stages of two blocks each, whose forward returns the loss."""

    def __init__(self) -> None:
        super().__init__()
        layers, inputs = [_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
        for outputs, stride in ((256, 1), (512, 2), (1024, 2), (2048, 2)):
            layers += [Bottleneck(inputs, outputs, stride), Bottleneck(outputs, outputs, 1)]
            inputs = outputs
        self.body, self.head = nn.Sequential(*layers), nn.Linear(inputs, _CLASSES)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16):
            return nn.functional.cross_entropy(self.head(self.body(images).mean((2, 3))), labels)


BLOCKS = [Bottleneck]


def build_model() -> nn.Module:
    """Return the model to train."""
    return Network()


def make_batch(generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return a batch of random images and labels."""
    images = torch.randn(_IMAGES, 3, 224, 224, generator=generator)
    return images, torch.randint(_CLASSES, (_IMAGES,), generator=generator)
