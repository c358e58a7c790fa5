from support.plugin_fixtures import _extended, data, workers  # noqa: F401
