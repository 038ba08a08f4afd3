import nibabel as nib
import numpy as np
import pytest

from shapeloss.cli import main


@pytest.fixture
def shapeloss(capfd, tmp_path, monkeypatch):
    """Run a command in a temporary folder, and return what it printed.

    With `fails`, it must fail with one line, which is returned instead. With `skips`, it must name
    that many cases and then fail, and all that it printed is returned.
    """
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=False, skips=0):
        status = main(list(map(str, arguments)))
        out, err = capfd.readouterr()
        if skips:
            assert (status, len(err.splitlines())) == (1, skips + 1), err
            return out + err
        assert (status != 0, len(err.splitlines())) == (fails, int(fails)), err
        return err if fails else out

    return run


@pytest.fixture
def save_mask(tmp_path):
    """Write a mask into the folder `masks`: as NIfTI if it has a spacing, and as .npy if not."""
    (tmp_path / "masks").mkdir()

    def save(name, mask, spacing=None):
        if spacing is None:
            np.save(tmp_path / "masks" / f"{name}.npy", mask)
        else:
            image = nib.Nifti1Image(np.uint8(mask), np.diag([*spacing, 1]))
            nib.save(image, tmp_path / "masks" / f"{name}.nii")

    return save
