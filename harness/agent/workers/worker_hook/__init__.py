"""This folder is put on the workers' PYTHONPATH, so it must hold nothing but the hook."""
