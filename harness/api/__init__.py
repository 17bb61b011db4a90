"""The contracts that plugins are written against, and plugin discovery."""
