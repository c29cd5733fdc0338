"""`bench`, `doctor`, `trace` and `db verify`: measuring again."""
