"""The sandbox for generated code. docs/code.md says what such code can and cannot do."""
