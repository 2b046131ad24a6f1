"""Running models: on the CPU in this process, and on the HTP in a child, since that backend can crash."""
