import pytest
import torch

from support import compute_scores, create_histories, create_untrained_model, generate_sequences
from support.models import reference_towers


@pytest.mark.parametrize("name", reference_towers.TOWERS)
def test_padded_reference_tower_matches_optimized_scores(name):
    model, tables = create_untrained_model(name, **{"layers": 2} if name == "pimi" else {})
    histories = create_histories(generate_sequences([1, 12, 2, 7, 5]), every_token=model.causal)
    optimized_scores = compute_scores(model, tables, histories)
    reference_towers.use_reference_tower(model)
    torch.testing.assert_close(compute_scores(model, tables, histories), optimized_scores, atol=1e-4, rtol=1e-4)
