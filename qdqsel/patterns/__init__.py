"""The matchers that policy and the front end share. They read a graph, and change nothing."""
