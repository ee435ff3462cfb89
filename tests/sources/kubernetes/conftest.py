import pytest

from tests.support.kubernetes import ControlPlane


@pytest.fixture(scope="package")
def control_plane(tmp_path_factory):
    """Lasts only while this package's tests run, because an idle control plane still takes CPU time."""
    lab = ControlPlane(tmp_path_factory.mktemp("kubernetes"))
    yield lab
    lab.close()


@pytest.fixture
def kubernetes(control_plane):
    """Gives an empty Kubernetes cluster. Tests share it, so a module that uses it is marked `SHARES_THE_LAB`."""
    yield control_plane
    control_plane.reset()
