"""The study of event credit. docs/study.md has its design and its result."""
