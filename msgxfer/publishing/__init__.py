"""The newest value for many readers. docs/publishing.md says how it works."""
