"""Put on the workers' PYTHONPATH, so it holds nothing but the hook."""
