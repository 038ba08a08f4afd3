"""One module per item. To add one, add a module with `run(setup) -> Iterator[Comparison]`."""
