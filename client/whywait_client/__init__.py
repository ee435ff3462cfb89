"""The light client keeps its copy of `dashboard` in this folder, so that it shares no module with the whole product."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))
