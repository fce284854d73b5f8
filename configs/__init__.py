"""The config: its YAML groups, its schema, and which keys may change when a run resumes."""

from configs.schema import Config

__all__ = ["Config"]
