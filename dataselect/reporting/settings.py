"""The report's default. Light: the command line imports it."""

TEST_IMAGES = 300  # that go through the backbone: ten seconds of two CPU cores
