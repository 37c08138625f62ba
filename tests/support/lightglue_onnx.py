"""Small graphs of our own in the forms that LightGlue-ONNX exports, which end by filtering matches with NonZero."""

import torch
from torch import nn
from torch.nn import functional

from support import exports

WIDTH = 32
nothing = nn.Identity()


def corners(images, count):
    """Bright spots in a batch of grey images, and the patch around each."""
    heat = functional.avg_pool2d(images, 3, 1, 1) - functional.avg_pool2d(images, 9, 1, 4)
    at = (heat * (heat == functional.max_pool2d(heat, 7, 1, 3))).flatten(1).topk(count).indices
    height, width = images.shape[2:]
    points = torch.stack([at % width, at // width], 2)
    size = (torch.stack if torch.jit.is_tracing() else torch.tensor)([width, height])
    grid = (points[:, :, None] + torch.cartesian_prod(*[torch.arange(-7.0, 8, 2)] * 2) + 0.5) / size
    patches = functional.grid_sample(images, grid * 2 - 1, align_corners=False)[:, 0]
    return points, functional.normalize(patches - patches.mean(2, keepdim=True), dim=2)


def nearest(points0, points1, rows0, rows1):
    """A log assignment in which position counts, so that the wrong frame gives other matches."""
    similarity = rows0 @ rows1.transpose(1, 2) * 60 + points0 @ points1.transpose(1, 2) * 3
    return similarity.log_softmax(1) + similarity.log_softmax(2)


class Block(nn.Module):
    """A layer of attention, with LightGlue's weights in their order."""

    def __init__(self, is_cross):
        super().__init__()
        self.inputs = nn.ModuleList(nn.Linear(WIDTH, n * WIDTH) for n in ([1, 1] if is_cross else [3]))
        self.merge = nn.Linear(WIDTH, WIDTH)
        hidden = 2 * WIDTH
        self.update = nn.Sequential(
            nn.Linear(hidden, hidden), nn.LayerNorm(hidden), nn.GELU(), nn.Linear(hidden, WIDTH)
        )
        nn.init.uniform_(self.update[1].weight, 0.02, 0.1)
        nn.init.normal_(self.update[1].bias, std=0.02)

    def forward(self, x, query, key, value):
        shares = (query @ key.transpose(1, 2) / WIDTH**0.5).softmax(2)
        return x + self.update(torch.cat([x, self.merge(shares @ value)], 2))


class LightGlue(nn.Module):
    """One layer and one head, from the paper. The layer is random and weak, so like descriptors still match."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.rates = nn.Linear(64, WIDTH), nn.Linear(2, WIDTH // 2, bias=False)
        self.own, self.cross = Block(is_cross=False), Block(is_cross=True)
        self.final, self.matchable = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
        nn.init.orthogonal_(self.embed.weight, 6)
        nn.init.normal_(self.rates.weight, std=3)
        nn.init.orthogonal_(self.final.weight, 3)
        nn.init.constant_(self.matchable.bias, 3)

    def forward(self, points0, points1, rows0, rows1):
        sides = []
        for points, rows in (points0, rows0), (points1, rows1):
            x, angles = self.embed(rows), self.rates(points)
            query, key, value = (self.own.inputs[0](x)[..., part::3] for part in range(3))
            sides.append(self.own(x, _turned(query, angles), _turned(key, angles), value))
        keys, values = ([project(x) for x in sides] for project in self.cross.inputs)
        sides = [self.cross(x, keys[side], keys[1 - side], values[1 - side]) for side, x in enumerate(sides)]
        first, second = (self.final(x) / WIDTH**0.25 for x in sides)
        similarity, sure = first @ second.transpose(1, 2), [functional.logsigmoid(self.matchable(x)) for x in sides]
        return similarity.log_softmax(1) + similarity.log_softmax(2) + sure[0] + sure[1].transpose(1, 2)


def _turned(x, angles):
    """Its channels come out in another order, which a product of two such does not mind."""
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.cat([even * angles.cos() - odd * angles.sin(), odd * angles.cos() + even * angles.sin()], 2)


def _mutual(scores):
    best0, best1, confidence = scores.argmax(2), scores.argmax(1), scores.amax(2).exp()
    return best0, confidence, (best1.gather(1, best0) == torch.arange(scores.shape[1])) & (confidence > 0.1)


def matcher_1(assign, *features):
    partners, confidence, kept = (tensor[0] for tensor in _mutual(assign(*features)))
    return torch.stack([torch.where(kept)[0], partners[kept]], 1), confidence[kept]


def matcher_2(assign, points, rows):
    partners, confidence, kept = _mutual(assign(points[0::2], points[1::2], rows[0::2], rows[1::2]))
    pair, first = torch.where(kept)
    return torch.cat([pair[:, None], first[:, None], partners[pair, first][:, None]], 1), confidence[pair, first]


def pipeline_1(assign, *images):
    points, rows = zip(*(corners(image, 512) for image in images), strict=True)
    sizes = [torch.stack([image.shape[3], image.shape[2]]).float() for image in images]
    normalised = [(one - size / 2) / (size.max() / 2) for one, size in zip(points, sizes, strict=True)]
    return *points, *matcher_1(assign, *normalised, *rows)


def pipeline_2(assign, images):
    points, rows = corners(images, 512)
    return points, *matcher_2(assign, 2 * points / torch.stack([images.shape[3], images.shape[2]]) - 1, rows)


IMAGE_AXES = {2: "height", 3: "width"}
FORMS = {
    "matcher-1": (
        matcher_1,
        {
            f"{name}{side}": ((1, 20 + side, width), {1: f"n{side}"})
            for name, width in (("kpts", 2), ("desc", 64))
            for side in (0, 1)
        },
        ["matches0", "mscores0"],
    ),
    "matcher-2": (
        matcher_2,
        {name: ((2, 20, width), {0: "batch", 1: "n"}) for name, width in (("keypoints", 2), ("descriptors", 64))},
        ["matches", "mscores"],
    ),
    "pipeline-1": (
        pipeline_1,
        {f"image{side}": ((1, 1, 64, 96), IMAGE_AXES) for side in (0, 1)},
        ["kpts0", "kpts1", "matches0", "mscores0"],
    ),
    "pipeline-2": (
        pipeline_2,
        {"images": ((2, 1, 64, 96), {0: "batch"} | IMAGE_AXES)},
        ["keypoints", "matches", "mscores"],
    ),
    "pipeline-2-of-one-pair": (
        pipeline_2,
        {"images": ((2, 1, 64, 96), IMAGE_AXES)},
        ["keypoints", "matches", "mscores"],
    ),
}


def export(path, form, *, lightglue):
    """With a `lightglue` that can be lifted, or a matcher that must run as exported."""
    call, inputs, outputs = FORMS[form]
    examples = {name: torch.rand(shape) for name, (shape, _) in inputs.items()}
    axes = {name: axes for name, (_, axes) in inputs.items()}
    if lightglue:
        return exports.export(path, LightGlue(), call, examples, outputs, 17, axes)
    return exports.export(path, nothing, lambda _, *tensors: call(nearest, *tensors), examples, outputs, 17, axes)
