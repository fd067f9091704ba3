"""Problem records, their readers, and warm-up traces made from annotations. Private."""
