from tests.export.conftest import one_operator_registry  # noqa: F401
