"""The model zoo: torchvision's classifiers and a few networks of other shapes.

No trained weights are downloaded. Weights are random, and BatchNorm statistics are taken from the real images that the
caller passes, so that activations have realistic ranges.
"""

import torch
import torchvision
from torch import nn
from torch.nn import functional


def unit(inputs, outputs, kernel=3, stride=1, activation=nn.ReLU):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs), activation()
    )


class CrossStage(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        half = outputs // 2
        self.split = unit(inputs, outputs, 1, activation=nn.SiLU)
        self.inner = nn.Sequential(unit(half, half, activation=nn.SiLU), unit(half, half, activation=nn.SiLU))
        self.merge = unit(3 * half, outputs, 1, activation=nn.SiLU)

    def forward(self, x):
        kept, worked = self.split(x).chunk(2, 1)
        return self.merge(torch.cat([kept, worked, worked + self.inner(worked)], 1))


class Detector(nn.Module):
    """YOLO-style: cross-stage blocks, pyramid pooling, two scales, and boxes in pixels joined to scores in [0, 1]."""

    def __init__(self, classes=20):
        super().__init__()
        down = [unit(a, b, stride=2, activation=nn.SiLU) for a, b in ((3, 16), (16, 32), (32, 64), (64, 128))]
        self.early = nn.Sequential(down[0], down[1], CrossStage(32, 32), down[2], CrossStage(64, 64))
        self.late = nn.Sequential(down[3], CrossStage(128, 128))
        self.pyramid = unit(3 * 128, 128, 1, activation=nn.SiLU)
        self.neck = CrossStage(128 + 64, 64)
        self.heads = nn.ModuleList(nn.Conv2d(width, 4 + classes, 1) for width in (64, 128))

    def forward(self, x):
        fine = self.early(x)
        coarse = self.late(fine)
        pooled = functional.max_pool2d(coarse, 5, 1, 2)
        coarse = self.pyramid(torch.cat([coarse, pooled, functional.max_pool2d(pooled, 5, 1, 2)], 1))
        fine = self.neck(torch.cat([functional.interpolate(coarse, scale_factor=2), fine], 1))
        rows = []
        for head, features, stride in zip(self.heads, (fine, coarse), (8, 16), strict=True):
            y = head(features).sigmoid().permute(0, 2, 3, 1)
            grid = torch.stack(torch.meshgrid(torch.arange(y.shape[2]), torch.arange(y.shape[1]), indexing="xy"), -1)
            centres, sizes = (y[..., :2] * 2 - 0.5 + grid) * stride, (y[..., 2:4] * 2) ** 2 * 4 * stride
            rows.append(torch.cat([centres, sizes, y[..., 4:]], -1).flatten(1, 2))
        return torch.cat(rows, 1)


class FaceBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(
            nn.BatchNorm2d(inputs),
            unit(inputs, outputs, activation=lambda: nn.PReLU(outputs)),
            unit(outputs, outputs, stride=stride, activation=nn.Identity),
        )
        self.skip = nn.Identity() if stride == 1 else unit(inputs, outputs, 1, stride, nn.Identity)

    def forward(self, x):
        return self.body(x) + self.skip(x)


class Embedder(nn.Module):
    """ArcFace-style, on 112×112: BatchNorm before convolutions, PReLU, and an L2-normalised embedding."""

    def __init__(self):
        super().__init__()
        widths = (32, 32, 64, 128, 256)
        blocks = [FaceBlock(*shape) for i in range(4) for shape in ((*widths[i : i + 2], 2), (*[widths[i + 1]] * 2, 1))]
        self.body = nn.Sequential(unit(3, 32, activation=lambda: nn.PReLU(32)), *blocks, nn.BatchNorm2d(256))
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(256 * 7 * 7, 256), nn.BatchNorm1d(256))

    def forward(self, x):
        return functional.normalize(self.head(self.body(x)))


class UNet(nn.Module):
    """Sides must be multiples of 8."""

    def __init__(self, widths=(16, 32, 64, 128), classes=4):
        super().__init__()
        pairs = list(zip((3, *widths), widths, strict=False))
        self.down = nn.ModuleList(nn.Sequential(unit(a, b), unit(b, b)) for a, b in pairs)
        self.widen = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, 2) for a, b in pairs[:0:-1])
        self.up = nn.ModuleList(nn.Sequential(unit(2 * a, a), unit(a, a)) for a, _ in pairs[:0:-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            x = block(functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for widen, block, skip in zip(self.widen, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([skip, widen(x)], 1))
        return self.head(x)


def super_resolution():
    convs = nn.Conv2d(3, 64, 5, padding=2), nn.Conv2d(64, 32, 3, padding=1), nn.Conv2d(32, 27, 3, padding=1)
    return nn.Sequential(convs[0], nn.Tanh(), convs[1], nn.Tanh(), convs[2], nn.PixelShuffle(3))


class SsdLite(nn.Module):
    """The backbone and heads, without anchors and NMS."""

    def __init__(self):
        super().__init__()
        whole = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)
        self.backbone, self.head = whole.backbone, whole.head

    def forward(self, x):
        return self.head(list(self.backbone(x).values()))


def _vision(name, **options):
    return lambda: torchvision.models.get_model(name, **options)


# Each model's constructor, and the side of its input.
ZOO = {
    "mobilenet_v2": (_vision("mobilenet_v2"), 224),
    "mobilenet_v3": (_vision("mobilenet_v3_large"), 224),
    "efficientnet_b0": (_vision("efficientnet_b0"), 224),
    "densenet121": (_vision("densenet121"), 224),
    "inception_v3": (_vision("inception_v3", aux_logits=False, init_weights=False), 299),
    "squeezenet": (_vision("squeezenet1_1"), 224),
    "shufflenet_v2": (_vision("shufflenet_v2_x1_0"), 224),
    "regnet_y_400mf": (_vision("regnet_y_400mf"), 224),
    "r3d_18": (_vision("r3d_18"), 112),
    "deeplab_v3": (_vision("deeplabv3_mobilenet_v3_large", weights_backbone=None), 224),
    "ssdlite": (SsdLite, 320),
    "detector": (Detector, 224),
    "embedder": (Embedder, 112),
    "unet": (UNet, 224),
    "super_resolution": (super_resolution, 112),
}
_FRAMES = {"r3d_18": 8}
_BATCH = 20  # images at once, which bounds the memory that taking BatchNorm statistics needs


def as_inputs(name, images):
    """The images at the model's size. A video is a pan across one image."""
    inputs = functional.interpolate(images, ZOO[name][1], mode="bilinear", antialias=True)
    if name in _FRAMES:
        return torch.stack([inputs.roll(2 * frame, -1) for frame in range(_FRAMES[name])], 2)
    return inputs


def build(name, images):
    """The model in eval mode, and the images as its inputs."""
    torch.manual_seed(0)
    model, inputs = ZOO[name][0]().eval(), as_inputs(name, images)
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.train().momentum = None
    with torch.no_grad():
        for batch in inputs.tensor_split(-(-len(inputs) // _BATCH)):
            model(batch)
    return model.eval(), inputs
