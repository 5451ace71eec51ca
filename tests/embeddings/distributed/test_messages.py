import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chronorec.embeddings.distributed.messages import decode_message, encode_message
from chronorec.embeddings.distributed.tensor_shards import CorruptFileError
from chronorec.events.errors import AccessDeniedError, UserError
from chronorec.trainer.run.attempts import AttemptSupersededError
from chronorec.trainer.run.checkpoints import TrainingState


@given(st.floats(allow_nan=False, allow_infinity=False), st.integers(0, 2**63))
def test_record_round_trips_exactly(loss, step):
    state = TrainingState(steps_per_epoch=1, loss=loss, step=step)
    assert decode_message(encode_message(state, TrainingState), TrainingState) == state


@given(st.sampled_from([UserError, CorruptFileError, AccessDeniedError, AttemptSupersededError]), st.text())
def test_error_round_trip_preserves_class_and_message(error_class, text):
    decoded = decode_message(encode_message(error_class(text), int), int)
    assert (type(decoded), str(decoded)) == (error_class, str(error_class(text)))


def test_pickle_data_is_rejected():
    with pytest.raises(ValueError, match="Invalid JSON"):
        decode_message(pickle.dumps(1), int)
