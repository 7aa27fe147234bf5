"""One module per table of docs/performance.md. Run each as `python -m benchmarks.NAME`."""
