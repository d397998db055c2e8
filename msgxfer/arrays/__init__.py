"""Host arrays: their dtypes and layouts, and an adapter for each library."""
