"""Reference implementations of the architectures: one full forward pass per view.

These share only weights with the package. They are the oracle in tests and the baseline in
benchmarks, so they are conventional and reasonably efficient.
"""

import math
from functools import partial

import torch
import torch.nn.functional as F


def plain_forward(model):
    """Return a differentiable function from features (L, D) to raw outputs, without dropout."""
    forward = {
        "AttentionMIL": run_attention,
        "CLAMSB": run_attention,
        "CLAMMB": run_clam_mb,
        "DSMIL": run_dsmil,
        "TransMIL": run_transmil,
        "ViT": run_vit,
        "MeanMLP": run_mlp,
    }[type(model).__name__]
    return partial(forward, model)


def apply_linear(layer, x):
    return F.linear(x, layer.weight, layer.bias)


def embed_patches(net, x):
    for layer in (net.embed, *net.deeper):
        x = F.relu(apply_linear(layer, x))
    return x


def embed_and_score(net, x):
    h = embed_patches(net, x)
    if net.gated:
        (wa, wb), (ba, bb) = net.project.weight.chunk(2), net.project.bias.chunk(2)
        gate = torch.tanh(F.linear(h, wa, ba)) * torch.sigmoid(F.linear(h, wb, bb))
    else:
        gate = torch.tanh(apply_linear(net.project, h))
    return h, apply_linear(net.score, gate).T


def run_attention(model, x):
    h, scores = embed_and_score(model.net, x)
    return apply_linear(model.head, scores.softmax(1) @ h)[0]


def run_clam_mb(model, x):
    h, scores = embed_and_score(model.net, x)
    return (model.head.weight * (scores.softmax(1) @ h)).sum(1) + model.head.bias


def run_dsmil(model, x):
    q = apply_linear(model.query_in, x)
    if model.query_out is not None:
        q = torch.tanh(apply_linear(model.query_out, F.relu(q)))
    v = F.relu(apply_linear(model.value[1], x)) if model.settings["project_values"] else x
    max_logits, critical = apply_linear(model.instance_head, x).max(0)
    pooled = (q[critical] @ q.T / math.sqrt(q.shape[1])).softmax(1) @ v
    head = model.head.weight.unflatten(0, (model.n_outputs, model.n_outputs))
    logits = torch.einsum("cod,cd->o", head, pooled) + model.bias
    return ((logits.sigmoid() + max_logits.sigmoid()) / 2).logit() if model.average else logits


def run_transmil(model, x):
    h = embed_patches(model, x)
    side = math.ceil(math.sqrt(len(h)))
    h = torch.cat([model.class_token[None], h, h[: side * side - len(h)]])
    h = h + apply_nystrom_attention(model.layer1, model.layer1.norm(h))
    if model.settings["ppeg"]:
        image = h[1:].T.reshape(1, -1, side, side)
        image = image + sum(conv(image) for conv in model.position.convs)
        h = torch.cat([h[:1], image[0].flatten(1).T])
    for number in range(2, model.settings.get("layers", 2) + 1):
        layer = getattr(model, f"layer{number}")
        h = h + apply_nystrom_attention(layer, layer.norm(h))
    return apply_linear(model.head, model.norm(h[0]))


def run_vit(model, x, coords=None):
    h = torch.cat([model.class_token[None], F.gelu(apply_linear(model.embed[0], x))])
    for layer in model.layers:
        qkv = apply_linear(layer.qkv, layer.norm(h)).view(len(h), 3, layer.heads, -1)
        q, k, v = qkv.permute(1, 2, 0, 3)
        scores = q @ k.mT / math.sqrt(q.shape[2])
        if layer.mask_class_token:
            assert coords is None, "Masked ALiBi has its reference in test_stamp.py."
            scores[:, 1:, 0] = -math.inf
        weights = scores.softmax(2)
        if coords is not None:
            token_coords = F.pad(coords, (0, 0, 1, 0))
            weights = weights - layer.slopes[:, None, None] * (
                token_coords[:, None] - token_coords
            ).norm(dim=2)
        h = h + apply_linear(layer.out, (weights @ v).transpose(0, 1).flatten(1))
        norm, first, _, _, second, _ = layer.feed_forward
        h = h + apply_linear(second, F.gelu(apply_linear(first, norm(h))))
    return apply_linear(model.head, model.norm(h[0]))


def run_mlp(model, x):
    h = x.mean(0)
    for layer in model.layers[:-1]:
        h = F.relu(apply_linear(layer, h))
    return apply_linear(model.layers[-1], h)


def apply_nystrom_attention(layer, x):
    n, m, heads = len(x), layer.landmarks, layer.heads
    x = F.pad(x, (0, 0, -n % m, 0))
    q, k, v = (
        apply_linear(projection, x).view(len(x), heads, -1).transpose(0, 1)
        for projection in (layer.query, layer.key, layer.value)
    )
    q = q / math.sqrt(q.shape[2])
    q_landmarks, k_landmarks = (t.unflatten(1, (m, -1)).mean(2) for t in (q, k))
    inverse = compute_pseudo_inverse((q_landmarks @ k_landmarks.mT).softmax(2))
    out = (q @ k_landmarks.mT).softmax(2) @ (inverse @ ((q_landmarks @ k.mT).softmax(2) @ v))
    out = out + F.conv2d(v[None], layer.taps[:, None, :, None], padding=(16, 0), groups=heads)[0]
    out = apply_linear(layer.out, out.transpose(0, 1).flatten(1))
    return out[:n] if layer.version == "0.0.9" else out[-n:]


def compute_pseudo_inverse(a):
    z = a.mT / (a.sum(1).max() * a.sum(2).max())
    eye = torch.eye(a.shape[1], dtype=a.dtype, device=a.device)
    for _ in range(6):
        az = a @ z
        z = z @ (13 * eye - az @ (15 * eye - az @ (7 * eye - az))) / 4
    return z
