"""TiCoSeRec (Dang et al., AAAI 2023) and CoSeRec (Liu et al., 2021).

Both are SASRec, trained with a contrastive loss between two augmented views of each history. Any causal retriever
supports that option: see `models/augmentation` and `models/losses/contrastive.py`. Serving needs no timestamps.
"""

from typing import ClassVar

from chronorec.models.retrievers.sasrec import SASRec


class TiCoSeRec(SASRec):
    """SASRec with contrastive views that make the time intervals more uniform."""

    static_shapes = True
    defaults: ClassVar = {"model.norm": "post", "augment.views": "time"}


class CoSeRec(SASRec):
    """SASRec with contrastive views augmented at random positions."""

    static_shapes = True
    defaults: ClassVar = {"model.norm": "post", "augment.views": "random", "augment.uniform_share": 0}
