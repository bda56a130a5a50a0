"""The built-in plugins, one module or package per feature. They use the same API as third-party plugins."""
