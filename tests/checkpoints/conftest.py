from support.held_workers import _held, held  # noqa: F401
from support.plugin_fixtures import _extended, data, workers  # noqa: F401
