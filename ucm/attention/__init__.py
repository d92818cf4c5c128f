"""Private. The tensor code of compression, sparse attention and chunk reuse. It knows no engine and no store."""
