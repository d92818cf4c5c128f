import os
import sys
from pathlib import Path

_STAND_INS = str(Path(__file__).with_name("stand_ins"))

sys.path.append(_STAND_INS)
os.environ["PYTHONPATH"] += os.pathsep + _STAND_INS
