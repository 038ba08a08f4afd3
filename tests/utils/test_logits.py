import pytest
import torch

from shapeloss._utils.logits import log_odds, read_logits


@pytest.mark.parametrize(("channels", "classes"), [(2, (1,)), (4, (2,)), (4, (1, 3))])
def test_log_odds_give_the_summed_probability(device, channels, classes):
    logits = 3 * torch.randn(2, channels, 5, device=device)
    expected = logits.softmax(1)[:, classes].sum(1, keepdim=True)
    torch.testing.assert_close(log_odds(logits, classes).sigmoid(), expected)


@pytest.mark.parametrize("logits", [torch.zeros(4, 4), torch.zeros(1, 2, 4, dtype=torch.long)])
def test_what_cannot_be_logits_is_refused(logits):
    with pytest.raises(ValueError, match="must be floats of shape"):
        read_logits(logits)
