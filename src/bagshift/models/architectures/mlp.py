"""A multilayer perceptron on the mean of the patches: the baseline without attention."""

from itertools import pairwise

from torch import Tensor, nn

from bagshift.models.base import MILModel
from bagshift.models.linear import Linear
from bagshift.models.pooling import ViewBatch, map_views, promote_to_float32
from bagshift.selection.views import Views


class MeanMLP(MILModel[Tensor]):
    """logits = layers(mean of x), with a ReLU between layers.

    The first layer commutes with the mean, so `encode` applies it.

    Args:
        n_features: D, the dimension of the features (N, D).
        n_outputs: C, the number of outputs (V, C).
        hidden: the dimension between layers.
        attention: unused. Every architecture takes it.
        dropout: the fraction of the hidden activations that is dropped in training.
        layers: the number of linear layers.
    """

    supports_packing = True

    def __init__(
        self,
        n_features: int,
        n_outputs: int,
        hidden: int = 512,
        attention: int = 0,
        dropout: float = 0.0,
        layers: int = 2,
    ) -> None:
        super().__init__(n_features, n_outputs, hidden=hidden, dropout=dropout, layers=layers)
        dims = [n_features, *[hidden] * (layers - 1), n_outputs]
        self.layers = nn.ModuleList(Linear(*sizes) for sizes in pairwise(dims))
        self.dropout = nn.Dropout(dropout)

    def encode(self, features: Tensor, coords: Tensor | None = None) -> Tensor:
        return self.per_patch(lambda x: (self.layers[0](x),), features)[0]

    def pool(self, state: Tensor, views: Views) -> Tensor:
        def average_batch(batch: ViewBatch) -> Tensor:
            is_valid = ~batch.padding[..., None]
            return (batch.gather(state) * is_valid).sum(1) / is_valid.sum(1)

        x = map_views(average_batch, views, state.device, elements_per_row=state.shape[1])
        for layer in list(self.layers)[1:]:
            x = layer(self.dropout(x.relu()))
        return promote_to_float32(x)
