# Named here too, so that a checkout that is not installed still has the plugin.
pytest_plugins = ["numerics.pytest_plugin", "pytester"]
