"""`Model.generate`: the options, the searches, and the cache that they decode with."""
