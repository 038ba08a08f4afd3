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


def egg(seed, shape=(30, 26, 22)):
    """Labels of an ellipsoid: 2 in its wall, and 5 in its core, which lies off centre."""
    radii = np.array([11, 8, 6.5]) * np.random.default_rng(seed).uniform(0.9, 1.1, 3)
    x, y, z = ((np.indices(shape).T - (np.array(shape) - 1) / 2) / radii).T
    core = (x - 0.25) ** 2 + (y - 0.1) ** 2 + z**2 < 0.3
    return np.uint8(np.where(core, 5, 2 * (x**2 + y**2 + z**2 < 1)))


@pytest.fixture(name="egg", scope="session")
def egg_fixture():
    return egg


@pytest.fixture(scope="session")
def egg_model(tmp_path_factory):
    """The path of a joint model that the command fitted to NIfTI files of 2 x 2 x 3 mm."""
    folder = tmp_path_factory.mktemp("eggs")
    for seed in range(8):
        nib.save(nib.Nifti1Image(egg(seed), np.diag([2, 2, 3, 1])), folder / f"{seed}.nii")
    path = folder / "egg.safetensors"
    options = ["--structures", "2,5", "--pose", "moments", "--modes", "3"]
    assert main(["fit", str(folder), "-o", str(path), *options]) == 0
    return path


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
