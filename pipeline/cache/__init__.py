"""A content-addressed cache that keeps results between runs. A key covers everything that its result depends on."""
