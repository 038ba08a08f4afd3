import pytest
import torch
from scans import foreground_dice, scans
from torch.utils.data import DataLoader, TensorDataset

import shapeloss as sl
from shapeloss.demo.unet import UNet

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Segmenter(lightning.LightningModule):
    def __init__(self, model, calibration="running"):
        super().__init__()
        torch.manual_seed(0)
        self.net = sl.WithDistanceHead(UNet(2, widths=(4, 8)), model)
        self.criterion = sl.ShapeLoss(model, calibration=calibration, ramp_steps=6)

    def training_step(self, batch, index):
        loss = self.criterion(self.net(batch[0]), batch[1])
        self.log_dict(self.criterion.terms)
        return loss

    def validation_step(self, batch, index):
        self.criterion(self.net(batch[0]), batch[1])
        self.log("val_total", self.criterion.terms["total"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-2)


def fit(module, device, epochs, checkpoint=None, **options):
    loader = DataLoader(TensorDataset(*scans(2, range(100, 104))), batch_size=2)
    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=1,
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(module, loader, loader, ckpt_path=checkpoint)
    return trainer


def test_it_learns_in_mixed_precision_with_accumulation(model_2d, device):
    module = Segmenter(model_2d)
    options = {"accumulate_grad_batches": 2, "check_val_every_n_epoch": 25}
    trainer = fit(module, device, 25, precision="bf16-mixed", **options)
    images, labels = scans(2, [110, 111])
    assert foreground_dice(module.net.eval()(images), labels) > 0.8
    assert module.criterion.steps == 50, "validation and its sanity check do not count"
    assert trainer.callback_metrics["val_total"] > 0
    assert set(module.criterion.names) <= set(trainer.callback_metrics)


@pytest.mark.parametrize("calibration", ["running", "learnable"])
def test_a_resumed_training_equals_an_unbroken_one(model_2d, calibration, device, tmp_path):
    unbroken, broken, resumed = (Segmenter(model_2d, calibration) for _ in range(3))
    fit(unbroken, device, 2)
    fit(broken, device, 1).save_checkpoint(tmp_path / "half.ckpt")
    fit(resumed, device, 2, tmp_path / "half.ckpt")
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict())
    assert resumed.criterion.term_weights["voxels"] != broken.criterion.term_weights["voxels"]
