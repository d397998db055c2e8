import pytest

from msgxfer.codec import registry

pytest.register_assert_rewrite("tests.codec.tables")


@pytest.fixture
def own_registry():
    """The registry's tables. What the test registers is forgotten afterwards."""
    tables = registry.BY_TYPE, registry.BY_NAME, registry._bases, registry._incomplete
    before = [dict(each) for each in tables]
    yield tables
    for table, content in zip(tables, before, strict=True):
        table.clear()
        table.update(content)
