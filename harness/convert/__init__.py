"""`python -m harness convert`: turn a config of ERNIEKit or PaddleFormers into a recipe."""
