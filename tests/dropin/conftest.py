import pytest
from support.common import write_folder

from feedline.image.lazy import why_off


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """29 JPEGs that are large enough to go the fast way. Shared, so never to be changed."""
    assert why_off() is None  # This also runs the trials once, for all the workers that the tests fork.
    return write_folder(tmp_path_factory.mktemp("photos"), 29, size=(150, 131))
