import pytest

pytest.register_assert_rewrite("tests.models.cases", "tests.models.layers")
