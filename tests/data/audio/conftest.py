from tests.data.images.conftest import upload  # noqa: F401
