"""Turn ops, functions, modules, proxies and KernelBench files into one `Target`, with cases and arguments."""
