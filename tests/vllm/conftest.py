def pytest_ignore_collect(collection_path, config):
    """All but one file need vLLM, and run under scripts/test-vllm."""
    needs_vllm = collection_path.name.startswith("test_") and collection_path.name != "test_without_vllm.py"
    return (needs_vllm and not config.pluginmanager.has_plugin("tests.vllm.on_vllm")) or None
