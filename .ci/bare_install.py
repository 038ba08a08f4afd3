"""What must hold where the wheel is installed without any extra."""

import importlib
import sysconfig
from pathlib import Path

import shapeloss

assert Path(shapeloss.__file__).is_relative_to(sysconfig.get_path("purelib")), shapeloss.__file__

for module, extra in [("plot", "plot"), ("integrations.nnunet.trainer", "nnunet")]:
    try:
        importlib.import_module(f"shapeloss.{module}")
    except ModuleNotFoundError as error:
        message = str(error)
    else:
        message = f"shapeloss.{module} imported without its extra."
    assert f'pip install ".[{extra}]"' in message, message
