"""Bytes as text, in whatever encoding they were saved."""


def encoding_of(content: bytes) -> str:
    import chardet

    found = chardet.detect(content, max_bytes=len(content) + 1, prefer_superset=True, compat_names=False)
    return found["encoding"] or "utf-8"
