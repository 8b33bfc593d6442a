"""A module in the style of a lab's own code, as files that tests write and BagShift imports."""

import sys

import torch

from bagshift.models.source import call_factory

LAYERS = """
import torch
from torch import nn

class GatedAttention(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.V, self.U, self.w = nn.Linear(dim, 8), nn.Linear(dim, 8), nn.Linear(8, 1)

    def forward(self, h):
        return self.w(torch.tanh(self.V(h)) * torch.sigmoid(self.U(h))).softmax(dim=1)
"""
MODULE = """
import torch
from torch import nn
from lab_layers import GatedAttention

class LabMIL(nn.Module):
    def __init__(self, in_dim, n_classes=2, p=0.1):
        super().__init__()
        self.fc = nn.Sequential(nn.Linear(in_dim, 16), nn.LayerNorm(16), nn.GELU(), nn.Dropout(p))
        self.attend, self.head = GatedAttention(16), nn.Linear(16, n_classes)

    def forward(self, bag):
        h = self.fc(bag)
        weights = self.attend(h)
        return {"logits": self.head(torch.bmm(weights.transpose(1, 2), h)[:, 0]), "A": weights}

def load():
    model = LabMIL(8)
    model.load_state_dict(torch.load("lab.pt"))
    return model
"""


def write_lab_files(directory, **arguments):
    """Write lab_mil.py, the lab_layers.py that it imports, and lab.pt. Return that module."""
    (directory / "lab_layers.py").write_text(LAYERS)
    (directory / "lab_mil.py").write_text(MODULE)
    sys.modules.pop("lab_layers", None)
    torch.manual_seed(0)
    module = call_factory(f"{directory / 'lab_mil.py'}:LabMIL", {"in_dim": 8} | arguments)
    torch.save(module.state_dict(), directory / "lab.pt")
    return module
