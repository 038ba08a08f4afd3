import sys

import pytest

from shapeloss.io import read_mask


@pytest.mark.parametrize(("module", "name"), [("SimpleITK", "mask.mha"), ("PIL", "mask.png")])
def test_a_missing_extra_is_named_with_its_command(module, name, tmp_path, monkeypatch):
    pytest.importorskip("imagecodecs")  # or the error would name that
    monkeypatch.setitem(sys.modules, module, None)
    for reader in ("metaimage", "png"):
        monkeypatch.delitem(sys.modules, f"shapeloss.io.formats.{reader}", raising=False)
    (tmp_path / name).touch()
    with pytest.raises(ModuleNotFoundError, match=rf'{module} .* pip install "\.\[io\]"'):
        read_mask(tmp_path / name)
