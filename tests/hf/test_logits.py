import pytest
import torch

from tests.helpers.tiny_models import base_model, opened, tokens
from torch_impl.distill import bucket_loss
from torch_impl.hf._layout import ModelLayout
from torch_impl.hf._logits import logit_settings


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("granite", {"logits_scaling": 8.0}),
        ("cohere", {"logit_scale": 0.0625}),
        ("gemma2", {"final_logit_softcapping": 2.0, "head_dim": 4}),
    ],
)
def test_the_adapters_loss_is_the_models_own(family, options):
    model, ids = base_model(family, **options), tokens(2, 6)
    layout = ModelLayout(model)
    hidden = layout.decoder(ids)[0][:, :-1]
    found = bucket_loss(
        hidden, layout.head.weight, None, labels=ids[:, 1:], **logit_settings(layout, "")
    )
    torch.testing.assert_close(found.loss, model(ids, labels=ids).loss)


def test_a_model_that_transforms_its_logits_otherwise_is_refused_by_name():
    base = base_model()
    base.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits.relu()))
    with pytest.raises(ValueError, match="a llama model changes its logits"):
        opened(base).write(tokens(1, 4))
