def sweep(*, dry_run: bool = False) -> dict[str, int]:
    raise NotImplementedError
