import json
import shutil

import pytest

from tests.helpers import GOLDEN


@pytest.fixture
def make_incident(tmp_path):
    """A copy of the golden incident, with its record changed by `edit`."""

    def make(name="incident", edit=None, **changes):
        folder = shutil.copytree(GOLDEN, tmp_path / "incidents" / name)
        record = json.loads((folder / "incident.json").read_text()) | {"id": name, **changes}
        if edit:
            edit(record)
        (folder / "incident.json").write_text(json.dumps(record))
        return folder

    return make
